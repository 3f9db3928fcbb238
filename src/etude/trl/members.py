"""The members of transformers' trainer that scripts use around training, for logging and for callbacks."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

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

    def end(self) -> None:
        self.accelerator.end_training()
