"""The members of transformers' trainer that save a model, write its card and upload it to the hub."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo

from etude.errors import EtudeError, brief, explained
from etude.jobs.hub import Repository, check_name, find_token
from etude.models.saving import save_alone
from etude.runs.saved_models import CARD, saving
from etude.trl.exports import Exporter, Training
from etude.trl.members import Members
from etude.utils.console import note

NO_TOKEN = "There is no token for the hub, so the model is only saved, in {}. `hf auth login` gives one."


class HubMembers(Members):
    hub_model_id: str | None = None
    _training: Training | None = None
    _best_is_loaded = False
    _upload: Future[Any] | None = None
    """The latest upload that was left to the background."""

    @property
    def _exporter(self) -> Exporter:
        training = self._training if self._training and self._training.folder.has_begun() else None
        return Exporter(self.model, self.processing_class, self._tokenizer, self.args, training)

    @property
    def _output(self) -> Path:
        return Path(self.args.output_dir).absolute()

    @property
    def _repository_name(self) -> str:
        return str(self.hub_model_id or self.args.hub_model_id or self._output.name)

    @cached_property
    def _uploader(self) -> ThreadPoolExecutor:
        """Its thread keeps the process alive until an upload has ended."""
        return ThreadPoolExecutor(max_workers=1)

    def _check_hub(self) -> None:
        """Say before training where the model will go, or why it cannot. Only a bad name stops the script."""
        check_name(self._repository_name)
        if not self.is_world_process_zero():
            return
        if not find_token(self.args.hub_token):
            return note(NO_TOKEN.format(self.args.output_dir))
        try:
            repository = self.init_hf_repo()
        except EtudeError as error:
            return note(f"{error} Training goes on, and the model will be saved in {self.args.output_dir}.")
        note(
            f"The model will be uploaded to '{repository.name}', which is "
            f"{'private' if repository.is_private else 'public'}, with any system prompt that all the rows share."
        )

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> Repository:
        private = self.args.hub_private_repo if private is None else private
        repository = Repository(self._repository_name, private, token or self.args.hub_token)
        self.hub_model_id = repository.name
        return repository

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Save the model and its tokenizer. As in transformers, upload them too if the config has `push_to_hub`."""
        if not self.is_world_process_zero():
            return
        folder = Path(output_dir or self.args.output_dir).absolute()
        with explained(), saving(folder, {"step": self.state.global_step}) as partial:
            save_alone(self.model, partial, folder, self.args.trust_remote_code)
            self._exporter.save_processing_class(partial)
        if self.args.push_to_hub and not _internal_call and find_token(self.args.hub_token):
            try:
                self.push_to_hub("Model save")
            except EtudeError as error:  # The script asked to save, and that is done.
                note(str(error))

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None, **_: Any
    ) -> None:
        if self.is_world_process_zero():
            with explained():
                self._write_card(self._output, model_name, dataset_name, [tags] if isinstance(tags, str) else tags)

    def _write_card(self, folder: Path, title: str | None = None, dataset: str | None = None, tags: Any = None) -> None:
        step = self.state.best_global_step if self._best_is_loaded else self.state.global_step
        tags = {self.method.lower(), *(tags or ()), *(getattr(self.model, "model_tags", None) or ())}
        self._exporter.write_card(folder, step, self._repository_name, title, dataset, tags)

    def _copy_card(self, folder: Path) -> None:
        """Copy the card in `output_dir`, which a subclass's `create_model_card` may have written."""
        if (self._output / CARD).is_file():
            shutil.copyfile(self._output / CARD, folder / CARD)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save the model, and upload an export of it. Nothing else in `output_dir` goes up, apart from the card."""
        if not self.is_world_process_zero():
            return None
        self.save_model(_internal_call=True)
        if not find_token(token or self.args.hub_token):
            self.create_model_card(**card)
            note(NO_TOKEN.format(self._output))
            return None
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        try:
            repository = self.init_hf_repo(token, private)
            self.create_model_card(**card)
            with explained():
                staged = self._exporter.stage(self._output, self._copy_card)
            send = partial(_send, staged, repository, commit_message, revision or self.args.hub_revision)
            if not blocking:
                return self._in_background(send, self._output)
            self._finish_uploads()
            return send()
        except EtudeError as error:
            raise EtudeError(f"{error} The model is saved in {self._output}.") from error

    def _push_checkpoint(self, checkpoint: Path) -> None:
        """Upload a checkpoint's model while training goes on, as `hub_strategy` asks. A failure is only reported."""
        args, state = self.args, self.state
        is_busy = bool(self._upload and not self._upload.done())
        if not args.push_to_hub or args.hub_strategy == "end" or not find_token(args.hub_token):
            return
        if is_busy and not (args.hub_always_push or self.control.should_training_stop):
            return
        self.callback_handler.on_push_begin(args, state, self.control)
        places = {"checkpoint": "last-checkpoint", "all_checkpoints": f"checkpoint-{state.global_step}"}
        place = next((name for strategy, name in places.items() if args.hub_strategy == strategy), "")
        message = f"Training in progress, step {state.global_step}"
        try:
            repository = self.init_hf_repo()
            staged = self._exporter.stage(checkpoint, self._write_card)
        except Exception as error:  # Training must go on.
            cause = error if isinstance(error, EtudeError) else f"Cannot prepare an upload ({brief(error)})."
            return note(f"{cause} The model is saved in {checkpoint}.")
        self._in_background(partial(_send, staged, repository, message, args.hub_revision, place), checkpoint)

    def _in_background(self, send: "partial[CommitInfo]", saved: Path) -> Future[CommitInfo]:
        def reported() -> CommitInfo:
            try:
                return send()
            except EtudeError as error:
                note(f"{error} The model is saved in {saved}.")
                raise

        self._upload = upload = self._uploader.submit(reported)
        return upload

    def _finish_uploads(self) -> None:
        wait([self._upload] if self._upload else [])


def _send(
    staged: Path, repository: Repository, message: str | None, revision: str | None, place: str = ""
) -> CommitInfo:
    """Upload an export to the repository's root, and to `place` too if one is given. Then delete it."""
    try:
        if place:
            repository.upload(staged, f"{message}, checkpoint", revision, place)
        return repository.upload(staged, message, revision)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
