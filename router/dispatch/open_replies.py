"""How much context a reply gets when its client set no `max_tokens`."""

from protocol.features import required_features
from protocol.worker_pb2 import FEATURE_GRAMMAR_RESUME
from router.dispatch.request_state import RequestState
from router.fleet.fleet import Fleet
from router.placement.placement import Placement
from router.placement.request import PlacementRequest

# Such a reply may start on a worker with only this much room, and move if it outgrows it.
_LEAST_ROOM_TOKENS = 1024


class OpenReplies:
    def __init__(self, fleet: Fleet, placement: Placement) -> None:
        self._fleet = fleet
        self._placement = placement

    def longest_tokens(self, request: RequestState) -> int:
        """The longest reply that any pool could give it; 0 if none is known to fit its prompt."""
        order = request.template
        placement_request = _minimal_request(request, order.prompt_tokens, 1)
        contexts = [
            g.hello.max_context_tokens
            for g in self._fleet.known()
            if placement_request.is_met_by(g)
        ]
        return max(contexts) - order.prompt_tokens if contexts else 0

    def room_tokens(self, request: RequestState, left_tokens: int) -> int:
        """The room that its next decode worker must have for the rest of the reply."""
        tokens = request.template.prompt_tokens + len(request.generated)
        # Ask for at most half a context, or a very short pool would get no open-ended request.
        halves = [group.hello.max_context_tokens // 2 for group in self._fleet.known()]
        room_tokens = min(left_tokens, _LEAST_ROOM_TOKENS, *halves)
        if request.template.HasField("grammar"):
            decoders = self._placement.decoders(_minimal_request(request, tokens, room_tokens))
            if any(FEATURE_GRAMMAR_RESUME not in group.features for group in decoders):
                # Its grammar would not survive a move, so it starts where it can grow the most.
                longest = max(group.hello.max_context_tokens for group in decoders)
                return min(left_tokens, longest - tokens)
        return room_tokens


def _minimal_request(request: RequestState, tokens: int, room_tokens: int) -> PlacementRequest:
    """A placement request with just enough detail to tell which pools could serve it."""
    return PlacementRequest(
        tokens=tokens,
        context_tokens=tokens + room_tokens,
        keys=(),
        reply_tokens=room_tokens,
        features=required_features(request.template),
        adapter=request.template.adapter,
        model=request.model,
        avoid=request.avoid,
    )
