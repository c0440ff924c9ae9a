"""A subclass of MMEngine's Runner with this package's checkpoints, a quiet console and a fast start-up."""

import inspect
import logging
import os
import platform
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy, deepcopy
from itertools import count
from pathlib import Path
from typing import Any

import torch
from mmengine import dist
from mmengine.hooks import EarlyStoppingHook, EMAHook, ProfilerHook
from mmengine.model import MMDistributedDataParallel
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config.settings import Settings
from avvp_zoo.data.loader import DeviceCache, Loader
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.plan_types import Plan
from avvp_zoo.engine.results import get_versions
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.engine.runner import cuda_graphs
from avvp_zoo.engine.runner.compilation import compile_loss
from avvp_zoo.engine.runner.config import PprintConfig
from avvp_zoo.engine.runner.history import fast_forward_epochs
from avvp_zoo.engine.runner.hooks import BestAndLastHook, ConsoleHook, NonBlockingInfoHook
from avvp_zoo.engine.runner.loop import TrainLoop
from avvp_zoo.engine.runner.metric import AVVPMetric
from avvp_zoo.engine.runner.optimizer import AutocastOptimWrapper
from avvp_zoo.engine.runner.process import run_on_main_process
from avvp_zoo.engine.runner.saving import BackgroundWriter, iter_unloadable_types, map_tensors
from avvp_zoo.engine.runner.tracking import SplitLoggerHook, fill_visualizer_defaults, log_scores
from avvp_zoo.errors import AVVPError, summarize_error
from avvp_zoo.models.assembly import ensure_list
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.devices import resolve_precision
from avvp_zoo.utils.paths import iter_numbered_names
from avvp_zoo.utils.writing import write_text

_RUN_COUNTER = count()
# Each batch shape needs a separate CUDA graph, and padding reduces the number of shapes.
_CUDA_GRAPH_PAD_MULTIPLE = 8


@contextmanager
def _wrap_setup_errors(action: str, config_key: str) -> Iterator[None]:
    """Turn the many exception types that MMEngine raises for a bad argument into an `AVVPError`."""
    try:
        yield
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        ImportError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        cause = summarize_error(error).rstrip(".")
        raise AVVPError(f"Cannot {action}: {cause}. Check the config's {config_key}.") from error


class AVVPRunner(Runner):
    """Trains a plan on `data["train"]` and validates on any `data["val"]`, or without a plan only scores.

    Use it as a context manager, which closes its log.

    Args:
        resume_checkpoint: The checkpoint to resume from.
        device_cache: The features that previous runs left on the GPU.
        hooks: Hook objects to register in addition to the config's.
    """

    def __init__(
        self,
        settings: Settings,
        parser: SingleBranchParser,
        data: Mapping[str, SplitData],
        run_dir: RunDirectory,
        device: torch.device,
        plan: Plan | None = None,
        resume_checkpoint: Checkpoint | None = None,
        device_cache: DeviceCache | None = None,
        hooks: Sequence[Any] = (),
    ) -> None:
        self.settings = settings
        self.parser = parser
        self.device = device
        self.plan = plan
        self.run_dir = run_dir
        self.base_seed = settings.randomness.seed
        self.precision = (
            resume_checkpoint.meta["precision"]
            if resume_checkpoint
            else resolve_precision(settings.precision, device)
        )
        self._device_cache = device_cache or DeviceCache()
        self._device_cache.evict_unused(data.values())
        self._is_training = plan is not None
        self._cleanup = ExitStack()
        self._resume_from = resume_checkpoint
        config = settings.to_config() | {"resume": False}
        self._config = PprintConfig(config, cfg_text=" ")
        super().__init__(
            parser,
            str(run_dir.folder),
            **(self._build_training_arguments(config, data) if plan else {}),
            default_hooks={
                "checkpoint": None,
                "sampler_seed": None,
                "logger": SplitLoggerHook(interval=settings.log_interval, ignore_last=False),
                "runtime_info": NonBlockingInfoHook(),
            },
            **{key: deepcopy(config[key]) for key in ("custom_hooks", "launcher", "env_cfg", "randomness")},
            visualizer=fill_visualizer_defaults(settings.visualizer),
            log_processor={"window_size": 1},
            resume=resume_checkpoint is not None,
            # MMEngine shares loggers and message hubs between runners of one name.
            experiment_name=f"{settings.name}_{os.getpid()}_{next(_RUN_COUNTER)}",
            # Hooks and back ends read `cfg.work_dir`. The stored config keeps the user's value, or None.
            cfg=PprintConfig(config | {"work_dir": str(run_dir.folder)}, cfg_text=" "),
        )
        for hook in hooks:
            self.register_hook(hook)
        if plan:
            self.writer = self._cleanup.enter_context(closing(BackgroundWriter(device)))
            self.checkpoint_hook = BestAndLastHook(
                plan.selection_metric, self.writer, settings.default_hooks.checkpoint
            )
            self.register_hook(self.checkpoint_hook)
            self.register_hook(ConsoleHook(self.checkpoint_hook, self._cleanup.enter_context(ExitStack())))

    def __enter__(self) -> "AVVPRunner":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._cleanup.close()
        finally:
            self.visualizer.close()
            for handler in self.logger.handlers:
                handler.close()

    def _build_loader(self, data: SplitData, **loader_kwargs: Any) -> Loader:
        rank, world_size = dist.get_dist_info()
        return Loader(
            data,
            self.device,
            rank=rank,
            world_size=world_size,
            device_cache=self._device_cache,
            **loader_kwargs,
        )

    def _build_training_arguments(
        self, config: Mapping[str, Any], data: Mapping[str, SplitData]
    ) -> dict[str, Any]:
        settings = self.settings
        # Padding and rounding also apply in eager mode, so that it matches CUDA graphs bitwise.
        supports_graphs = cuda_graphs.supports_cuda_graphs(self.device)
        padding = {"pad_to_multiple": _CUDA_GRAPH_PAD_MULTIPLE if supports_graphs else 1}
        wrapper = deepcopy(config["optim_wrapper"]) | {
            "type": AutocastOptimWrapper.__name__,
            "round_lr_to_fp32": supports_graphs,
        }
        wrapper["precision"] = self.precision
        if settings.auto_scale_lr.enable:
            batch_size = settings.train_dataloader.batch_size * dist.get_world_size()
            wrapper["optimizer"]["lr"] *= batch_size / settings.auto_scale_lr.base_batch_size
        arguments = {
            "train_dataloader": self._build_loader(data["train"], **config["train_dataloader"], **padding),
            "train_cfg": {"type": TrainLoop, "log_interval": settings.log_interval, **config["train_cfg"]},
            "optim_wrapper": wrapper,
            "param_scheduler": deepcopy(settings.param_scheduler),
        }
        if "val" in data:
            validation = {
                "val_dataloader": self._build_loader(data["val"]),
                "val_evaluator": [AVVPMetric(data["val"], self.parser.spec.classes)],
            }
            arguments |= validation | {"val_cfg": {}}
        return arguments

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        if isinstance(hook, dict):
            config = dict(hook)
            priority = config.pop("priority", priority)
            with _wrap_setup_errors(f"build the hook {config['type']}", "custom_hooks"):
                hook = HOOKS.build(config)
        if isinstance(hook, EarlyStoppingHook | ProfilerHook) and not self._is_training:
            return  # These need a training loop.
        if isinstance(hook, ProfilerHook) and self._resume_from is not None:
            return  # It profiles the first epoch, whose trace must not be overwritten.
        with _wrap_setup_errors(f"register the hook {type(hook).__name__}", "custom_hooks"):
            super().register_hook(hook, priority)

    def check_setup(self) -> None:
        """Raise an `AVVPError` for an invalid optimizer, schedule or MMEngine hook, by trying out copies."""
        loop = self.train_loop
        with _wrap_setup_errors("build the optimizer", "optim_wrapper"):
            wrapper = self.build_optim_wrapper(deepcopy(self.optim_wrapper))
            inspect.signature(wrapper.optimizer.step).bind()  # LBFGS needs a closure.
            if wrapper.clip_grad_kwargs:
                inspect.signature(wrapper.clip_func).bind([], **wrapper.clip_grad_kwargs)
        for config in ensure_list(self.param_schedulers):
            with (
                _wrap_setup_errors(f"run the scheduler {config['type']}", "param_scheduler"),
                warnings.catch_warnings(action="ignore"),  # It expects an optimizer step first.
            ):
                (scheduler,) = self._build_param_scheduler(config, wrapper)
                for _ in range(loop.max_epochs if scheduler.by_epoch else loop.max_iters):
                    scheduler.step()
        for hook in self.hooks:
            with _wrap_setup_errors(f"start {type(hook).__name__}", "custom_hooks"):
                self._check_hook(hook)

    def _check_hook(self, hook: Any) -> None:
        if type(hook) is EMAHook:
            trial_hook = copy(hook)
            trial_hook.before_run(self)
            trial_hook.before_train(self)
        elif type(hook) is ProfilerHook:  # Its `before_run` would start the profiler.
            hook._parse_trace_config(self)
            if not hook.by_epoch and hook.profile_times > self.max_iters:
                raise ValueError(f"profile_times must be <= {self.max_iters}, got {hook.profile_times}")

    def train(self) -> torch.nn.Module:
        with ExitStack() as self._training_context:
            return super().train()

    def _maybe_compile(self, target: str) -> None:
        """Compile until training ends. MMEngine calls this after the hooks have copied the model."""
        if self.settings.compile:
            lengths = self.train_dataloader.dataset.lengths
            has_varying_lengths = bool(lengths.min() != lengths.max())
            self._training_context.enter_context(
                compile_loss(self.parser, self.settings, has_varying_lengths)
            )
            message = "Compiling the training step with torch.compile. The first steps can take minutes."
            logger.info(message)
            self.logger.info(message)

    def evaluate(self, data: SplitData) -> AVVPMetric:
        """Run MMEngine's test loop on a split, with the current weights."""
        metric = AVVPMetric(data, self.parser.spec.classes)
        self._test_dataloader = self._build_loader(data)
        self._test_evaluator = [metric]
        self._test_loop = self.build_test_loop({})
        if not self._is_training:  # The logging hook sets its file name here.
            self.call_hook("before_run")
        self._test_loop.run()
        # After training these are the best epoch's weights, whose scores do not belong on the `val` curve.
        prefix = "best_val" if self._is_training and data.split == "val" else data.split
        log_scores(self, prefix, metric.evaluation.scores, self.epoch if self._is_training else 0)
        return metric

    def _collect_state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the weights, and the entries that the hooks add to a checkpoint."""
        meta = {"epoch": self.epoch, "iter": self.iter}
        hook_state: dict[str, Any] = {"state_dict": self.parser.state_dict(), "meta": meta}
        self.call_hook("before_save_checkpoint", checkpoint=hook_state)
        weights = hook_state.pop("state_dict")
        for key, value in hook_state.items():
            if cls := next(iter_unloadable_types(value), None):
                raise AVVPError(
                    f"A hook stores a {cls.__module__}.{cls.__name__} in checkpoint[{key!r}], so the "
                    "checkpoint would not load with weights_only=True. In before_save_checkpoint, convert it "
                    "to tensors, Python numbers, strings, lists and dicts."
                )
        return weights, hook_state

    def create_checkpoint(self, **meta: Any) -> Checkpoint:
        """Return a copy of the weights on their device, with what resuming needs."""
        weights, hook_state = self._collect_state()
        meta |= {"epoch": self.epoch, "iter": self.iter, "seed": self.base_seed, "precision": self.precision}
        training = {"optimizer": self.optim_wrapper.optimizer.state_dict()["state"], "hooks": hook_state}
        training["stopped"] = self.train_loop.stop_training
        weights, training = map_tensors(torch.clone, (weights, training))
        assert self.plan is not None
        meta |= {"config": self.settings.name, "parameters": self.parser.count_parameters()}
        meta |= {"fingerprint": self.plan.fingerprint}
        return Checkpoint(
            self._config.to_dict(),
            self.parser.spec,
            weights,
            meta,
            training,
            self.plan.contents,
            self.plan.user_code,
        )

    def _load_state(self, weights: Mapping[str, Any], hook_state: Mapping[str, Any]) -> None:
        """Load through the hooks, since one such as `EMAHook` keeps separate weights."""
        stored = {**hook_state, "state_dict": dict(weights)}
        self.call_hook("after_load_checkpoint", checkpoint=stored)
        self.parser.load_state_dict(stored["state_dict"])

    def load_best_weights(self, best: Checkpoint) -> None:
        """Load `best` after training. The hooks get their current state back, since `best` holds none."""
        self._resume = False  # Otherwise `EMAHook` would keep the last epoch's average.
        self._load_state(best.state_dict, map_tensors(torch.clone, self._collect_state()[1]))

    def load_or_resume(self) -> None:
        if (checkpoint := self._resume_from) is None:
            fast_forward_epochs(self, 0, [])
            return
        assert checkpoint.training is not None
        self._resume_from = None
        self.checkpoint_hook.restore_state(checkpoint)
        optimizer = self.optim_wrapper.optimizer
        optimizer.load_state_dict(optimizer.state_dict() | {"state": checkpoint.training["optimizer"]})
        fast_forward_epochs(self, checkpoint.meta["epoch"], self.checkpoint_hook.history)
        self.train_loop._iter = checkpoint.meta["iter"]
        self.train_loop.stop_training |= checkpoint.training.get("stopped", False)
        self._load_state(checkpoint.state_dict, checkpoint.training.get("hooks", {}))

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        """Find the rank and the timestamp, without MMEngine's changes to the process and to OpenCV."""
        self._rank, self._world_size = dist.get_dist_info()
        if env_cfg["cudnn_benchmark"]:
            torch.backends.cudnn.benchmark = True
        self._timestamp = run_on_main_process(self._create_log_dir)

    def _create_log_dir(self) -> str:
        now = time.strftime("%Y%m%d_%H%M%S")
        for name in iter_numbered_names(now, "_"):
            with suppress(FileExistsError):  # Another run started in the same second.
                Path(self.work_dir, name).mkdir()
                break
        return name

    def build_logger(self, *args: Any, **kwargs: Any) -> logging.Logger:
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.setLevel(logging.ERROR)
        return logger

    def _log_env(self, env_cfg: dict[str, Any]) -> None:
        """Log the environment and the config, without starting compilers as MMEngine's report does."""
        device = (
            torch.cuda.get_device_name()
            if self.device.type == "cuda"
            else f"{torch.get_num_threads()} CPU threads"
        )
        environment = {
            "platform": platform.platform(),
            "device": device,
            "processes": self.world_size,
            **get_versions(),
        }
        self.logger.info(
            "Environment:\n" + "\n".join(f"    {key}: {value}" for key, value in environment.items())
        )
        self.logger.info(f"Config:\n{self.cfg.pretty_text}")

    def dump_config(self) -> None:
        path = self.run_dir.get_config_path(self.settings.name)
        is_source_config = self.settings.file is not None and path.resolve() == self.settings.file.resolve()
        if self._is_training and self.rank == 0 and not is_source_config:
            write_text(path, self._config.pretty_text)

    def wrap_model(self, model_wrapper_cfg: Any, model: torch.nn.Module) -> torch.nn.Module:
        model = model.to(self.device)
        if not (self.distributed and self._is_training):
            return model
        # Which parameters get a gradient depends on the epoch's losses.
        device_ids = [torch.cuda.current_device()] if self.device.type == "cuda" else None
        return MMDistributedDataParallel(module=model, device_ids=device_ids, find_unused_parameters=True)

    def _init_model_weights(self) -> None:
        """Do nothing: modules initialize themselves, and checkpoints load before the runner is built."""
