"""What is streamed in one sampling run. The node's text, ComfyUI's estimate and the refusal all follow from it."""

from collections.abc import Callable
from typing import Any

from ..host import host_sparse
from ..ui.feedback import SamplingStatus
from . import patches
from .budget import Render, gigabytes
from .part import find

TOPIC = "low_memory"

_FRAGMENTATION = 1.1


class Plan:
    BROUGHT = "another node or plugin runs it"

    def __init__(self, render: Render, cause: str, status: SamplingStatus) -> None:
        self.render, self._cause, self._status = render, cause, status
        self.whole: dict[str, str] = {}  # The parts that are not streamed, and why.
        self.doubt: str | None = None  # Why a step may need more than Keel can tell.
        self.is_live = False  # Whether each change is shown at once.
        self._known = render.family.knows(render.setting.network)
        self._said = {""}

    def foresee(self, model: Any) -> None:
        """Takes in the patches of a model that is yet to be loaded."""
        family, network, coming = self.render.family, self.render.setting.network, patches.coming_patches(model)
        blocks = find(network, family.block.path)
        owned = [(part, network) for part in family.parts] + [
            (p, block) for p in family.block.parts for block in blocks
        ]
        for part, owner in owned:
            for module in find(owner, part.path):
                its_own = module is not network and (module in coming or patches.is_replaced(module))
                hooked = part is family.block.attention and patches.is_hooked(module)
                if its_own or hooked or patches.is_patched_within(part, module, coming):
                    self.leave_whole(part.name, patches.PATCHED)
        if family.block.brought and host_sparse.has_node(model):
            self.leave_whole(family.block.attention.name, self.BROUGHT)
        if not self._known:
            self.doubt = f"Keel does not know what this variant of {family.name} ({type(network).__name__}) needs"
        elif patches.has_foreign_class(network) or patches.others_need_memory(model):
            self.doubt = "other nodes or plugins may need more"

    def leave_whole(self, part: str, reason: str) -> None:
        if part not in self.whole:
            self.whole[part] = reason
            self.publish()

    @property
    def is_certain(self) -> bool:
        return not (self.whole or self.doubt)

    def estimator(self, hosts: Callable[..., float]) -> Callable[..., float]:
        """In place of the model's `memory_required`, by which ComfyUI decides how many weights stay on the card."""

        def memory_required(input_shape: list[int], *args: Any, **kwargs: Any) -> float:
            need = self.render.resized(batch=input_shape[0]).need(self.whole)
            ours = _FRAGMENTATION * need + self.render.working_weights
            return ours if self.is_certain else hosts(input_shape, *args, **kwargs)

        return memory_required

    def check(self, card: int, free: int, may_be_split: bool) -> None:
        """A need between the room and the card's size is only warned of: the card may be driving no screen."""
        render = self.render
        room, need = render.room(card, free), render.need(self.whole)
        self.is_live = True
        self.publish()
        self._status.show()
        if self._known and need > room:
            advice = render.advice(lambda shorter: shorter.need(self.whole) <= room)
            warning = (
                f"Even streamed, this render needs about {gigabytes(need)} beside the weights, and this "
                f"{gigabytes(card)} card leaves {gigabytes(max(room, 0))}. {advice}"
            )
            self.say(warning)
            if self.is_certain and need > card and not may_be_split:
                raise RuntimeError(warning)

    def say(self, text: str, topic: str = "") -> None:
        """Only the first time does it go into the log."""
        tell = self._status.note if text in self._said else self._status.announce
        self._said.add(text)
        tell(topic or text, text)

    def publish(self) -> None:
        if not self.is_live:
            return
        self._status.note(TOPIC, self._summary())
        for part in sorted(self.render.family.part_names):
            reason = self.whole.get(part)
            self.say(f"The {part} is left whole, as {reason}." if reason else "", topic=f"{TOPIC} {part}")

    def _summary(self) -> str:
        render, block = self.render, self.render.family.block
        if all(part.name in self.whole for part in (block, *block.parts)):
            return f"Low memory: the blocks cannot be streamed, though {self._cause}."
        what = "some parts of the blocks are" if block.name in self.whole else "blocks are"
        text = f"Low memory: {what} streamed, as {self._cause}. The video differs a little from a whole run's."
        if self._known:
            text += (
                f" A step needs about {gigabytes(render.need(self.whole))} beside the weights, "
                f"where whole blocks need {gigabytes(render.whole_need)}."
            )
        return text + (f" ComfyUI keeps its own estimate, as {self.doubt}." if self.doubt else "")
