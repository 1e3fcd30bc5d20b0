"""The end of a federation's run: the public part of its result, to which each player adds its own."""

import json
from dataclasses import replace

import numpy as np

from mpfl.game.observation import Sum
from mpfl.game.roster import Roster
from mpfl.messages.message import Values
from mpfl.rounds.result import Result, Status, from_report
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.schema import ProtocolError, read_announcement, write_announcement

_COUNTS = "rounds", "bits_up", "bits_down", "oracle_calls"


def public_part(roster: Roster, result: Result, run: int) -> wire.Finish:
    arrays = {"multipliers": result.multipliers, **{f"history.{name}": each for name, each in result.history.items()}}
    if isinstance(roster.observe, Sum) and roster.total is not None and result.total is not None:
        arrays["total"] = roster.total.ravel(result.total)
    [(form, payload)] = write_announcement(arrays, [range(1)])
    # A message that draws on the players' reports may speak of one of them.
    message = (
        result.message if result.x is None else f"{result.status.replace('_', ' ')} after {result.rounds:,} rounds"
    )
    header = {"message": message, "settings": result.settings, **{name: getattr(result, name) for name in _COUNTS}}
    return wire.Finish(status=result.status, run=run, header=json.dumps(header | {"form": form}), payload=payload)


def own_result(roster: Roster, index: int, finish: wire.Finish, report: Values) -> Result:
    """The result as one player has it, which names no other."""
    try:
        header, status = json.loads(finish.header), Status(finish.status)
        arrays = {
            name: np.array(each) for name, each in read_announcement(header["form"], finish.payload, range(1)).items()
        }
        history = {name.removeprefix("history."): each for name, each in arrays.items() if name.startswith("history.")}
        if (
            len({each.shape for each in (history["round"], history["bits"], history["residual"], *history.values())})
            > 1
        ):
            raise ValueError("its history is ragged")
        public = Result(
            x=None,  # type: ignore[arg-type]
            names=[roster.names[index]],
            status=status,
            message=str(header["message"]),
            multipliers=arrays["multipliers"],
            history=history,
            check=None,
            settings=dict(header["settings"]),
            total=roster.total.unravel(arrays["total"]) if roster.total and "total" in arrays else None,
            **{name: int(header[name]) for name in _COUNTS},  # type: ignore[arg-type]
        )
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ProtocolError(f"the coordinator's result is malformed: {error}") from None
    shape = roster.shapes[index]
    alone = Roster({roster.names[index]: shape.unravel(np.zeros(shape.size))})
    return replace(public, **from_report(alone, report, status))
