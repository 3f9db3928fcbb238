"""Sets the limits, which cannot be raised again, and runs main.py from this folder."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` imports enum, which is slow.
import os
import resource
import sys


def main() -> None:
    memory, file_size, seconds = map(int, sys.argv[1:4])
    limits = {resource.RLIMIT_FSIZE: file_size, resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: 256}
    limits |= {resource.RLIMIT_CPU: seconds} if seconds else {}
    limits |= {resource.RLIMIT_AS: memory} if sys.platform == "linux" else {}
    for kind, value in limits.items():
        hard = resource.getrlimit(kind)[1]
        value = value if hard == resource.RLIM_INFINITY else min(value, hard)
        resource.setrlimit(kind, (value, value))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python would turn it into an error that can be caught.

    import site

    site.setquit()  # Contest programs call exit().
    folder = os.path.dirname(__file__)
    sys.path += [folder, *sys.argv[4:]]
    sys.argv = ["main.py"]
    with open(os.path.join(folder, "main.py"), "rb") as file:
        source = file.read()
    module = sys.modules["__main__"] = type(sys)("__main__")
    try:
        exec(compile(source, "main.py", "exec"), vars(module))
    except Exception as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Without this file's frame.
        sys.__excepthook__(type(error), error, error.__traceback__)
        sys.exit(1)


if __name__ == "__main__":
    main()
