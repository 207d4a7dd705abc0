"""Where a dataset's batches are built: on the CPU, on a device, or partly on each."""

from dataclasses import dataclass

from ...episodes import AnchorRanges, DatasetError
from ...transforms.chain import Chain
from ...transforms.image_steps import PerSample, knows_devices
from ..loading.host import Stage
from ..loading.workers import ImageWork
from ..opened_data import OpenedData
from ..options import Loading, Options
from .batches import Batches
from .device_batches import DeviceBatches, cameras_of
from .lane import Road
from .pending_batches import PendingBatches
from .resident import ResidentBatches


@dataclass(frozen=True)
class Roads:
    """Chooses by the options and the chain.

    Attributes:
        loading: A mixture's options, or else the dataset's own.
        is_resident_format: Whether a `device` means by default that the data is kept there.
    """

    opened: OpenedData
    options: Options
    loading: Loading
    is_resident_format: bool

    @property
    def needs_device(self) -> bool:
        """Whether reading itself happens there, so that no worker can do it."""
        return self._is_resident or self._decodes_there

    def check_workers(self) -> None:
        if self.needs_device and self.loading.num_workers:
            fix = "Workers cannot reach data on a device: set resident=False."
            raise DatasetError(f"Expected `device` or `num_workers`, found both. {fix}")

    def image_work(self, stage: Stage) -> ImageWork:
        options, plan = self.options, self.opened.plan
        if self._is_resident or not any(w.is_image for w in plan.windows.values()):
            return "none"
        chain = self.opened.chain(options.of_stage(stage == "train"))
        is_serial = any(isinstance(step, PerSample) for step in chain.steps)
        if self.loading.target:
            steps = chain.only(cameras_of(plan)).steps
            is_serial = not (self.needs_device or all(map(knows_devices, steps)))
        return "serial" if is_serial and not options.images_on_device else "threaded"

    def batches(
        self, stage: Stage, anchors: AnchorRanges, chain: Chain, threads: int, road: Road | None
    ) -> Batches:
        arguments = self.opened.plan, anchors, chain, self.options.seed
        if road is None:
            if self.options.images_on_device and self.image_work(stage) != "none":
                return PendingBatches(*arguments, threads, stage == "train")
            return Batches(*arguments, threads)
        if self._is_resident:
            return ResidentBatches(*arguments, road.lane, self.opened.on_device)
        # Workers cannot reach a device, and a user's callable may expect the CPU.
        if road.has_workers or self.image_work(stage) == "serial":
            batches = Batches(*arguments, threads)
            batches.lane = road.lane
            return batches
        return DeviceBatches(*arguments, threads, road.lane, self._decodes_there)

    @property
    def _decodes_there(self) -> bool:
        return self.loading.decode_on_device or self.options.decode_on_device

    @property
    def _is_resident(self) -> bool:
        for choice in (self.loading.resident, self.options.resident):
            if choice is not None:
                return choice
        by_default = self.is_resident_format and not self._decodes_there
        return by_default and self.options.device is not None
