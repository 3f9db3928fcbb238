"""The members of transformers' trainer that scripts use around training: logging, saving and sharing."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import get_token

from etude.errors import EtudeError, explained
from etude.models.image_text import is_image_text
from etude.models.processor import ImageProcessor
from etude.models.saving import save_alone
from etude.runs.saved_models import saving
from etude.trl import hub
from etude.trl.translation import own_settings
from etude.types import Row
from etude.utils.console import note
from etude.utils.files import read_record, write_text


class Members:
    method: str
    args: Any
    model: Any
    processing_class: Any
    state: Any
    control: Any
    callback_handler: Any
    hub_model_id: str | None = None
    is_fsdp_enabled = is_deepspeed_enabled = False

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Etude's {type(self).__name__} has no '{name}'. docs/moving.md lists what it has.")

    @cached_property
    def accelerator(self) -> Any:
        """An `Accelerator` for scripts to tell the processes apart and join their results. Training does not use it."""
        from accelerate import Accelerator

        return Accelerator(cpu=self.args.use_cpu)

    @property
    def tokenizer(self) -> Any:
        return self.processing_class

    @property
    def _tokenizer(self) -> Any:
        """The tokenizer, which an image-text model's processor holds."""
        return getattr(self.processing_class, "tokenizer", self.processing_class)

    @property
    def model_wrapped(self) -> Any:
        return self.model

    def is_world_process_zero(self) -> bool:
        return bool(self.args.process_index == 0)

    def is_local_process_zero(self) -> bool:
        return bool(self.args.local_process_index == 0)

    def get_num_trainable_parameters(self) -> int:
        return sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def log(self, logs: Row, start_time: float | None = None) -> None:
        logs |= {} if self.state.epoch is None else {"epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.control = self.callback_handler.on_log(self.args, self.state, self.control, logs)

    def log_metrics(self, split: str, metrics: Row) -> None:
        if self.is_world_process_zero():
            note("\n".join([f"{split} metrics", *(f"  {name} = {metrics[name]}" for name in sorted(metrics))]))

    def save_metrics(self, split: str, metrics: Row, combined: bool = True) -> None:
        if self.is_world_process_zero():
            write_text(self._in_output(f"{split}_results.json"), json.dumps(metrics, indent=2))
            if combined:
                together = self._in_output("all_results.json")
                write_text(together, json.dumps(read_record(together) | metrics, indent=2))

    def save_state(self) -> None:
        if self.is_world_process_zero():
            self.state.save_to_json(str(self._in_output("trainer_state.json")))

    def _in_output(self, name: str) -> Path:
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        return Path(self.args.output_dir, name)

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Save the model and its tokenizer. As in transformers, upload them too if the config has `push_to_hub`."""
        if not self.is_world_process_zero():
            return
        folder = Path(output_dir or self.args.output_dir).absolute()
        with explained(), saving(folder, {"step": self.state.global_step}) as partial:
            save_alone(self.model, partial, folder, self.args.trust_remote_code)
            self._save_processing_class(partial)
        if self.args.push_to_hub and not _internal_call and self._token():
            try:
                self.push_to_hub("Model save")
            except EtudeError as error:  # The script asked to save, and that is done.
                note(str(error))

    def _save_processing_class(self, folder: Path) -> None:
        config, given = self.model.config, self.processing_class
        if is_image_text(config):
            source = given if hasattr(given, "image_processor") else config.name_or_path
            args, trust = own_settings(self.args).get("data.processor_args") or {}, self.args.trust_remote_code
            ImageProcessor(config.name_or_path, source, config, self._tokenizer, args, trust).save(folder)
        self._tokenizer.save_pretrained(folder)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None, **_: Any
    ) -> None:
        if self.is_world_process_zero():
            name = model_name or self._repository().rpartition("/")[2]
            tags = {"etude", self.method.lower(), *([tags] if isinstance(tags, str) else tags or ())}
            hub.write_card(
                Path(self.args.output_dir), name, self.method, self.model.config.name_or_path, dataset_name, tags
            )

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        if not self.is_world_process_zero():
            return None
        args, folder = self.args, Path(self.args.output_dir).absolute()
        self.save_model(_internal_call=True)
        self.create_model_card(**card)
        if not (token := token or self._token()):
            note(hub.NO_TOKEN.format(folder))
            return None
        private = args.hub_private_repo if private is None else private
        self.hub_model_id, commit = hub.upload(
            folder, self._repository(), token, private, revision or args.hub_revision, commit_message
        )
        return commit

    def _repository(self) -> str:
        return str(self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name)

    def _token(self) -> str | None:
        return self.args.hub_token or get_token()

    def end(self) -> None:
        self.accelerator.end_training()
