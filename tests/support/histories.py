"""Generates what the journals of a job would show, with a fault planted in it or none."""

from collections import Counter, defaultdict

from ddp_watchdog.model.evidence import Call, Counts, JobSnapshot, Kind, RankSnapshot, Traffic


def _program(generator, size):
    """Events in one global order, so that it cannot deadlock. It ends with a world collective."""
    groups = {f"split-{n}": sorted(generator.sample(range(size), 3)) for n in range(3)}
    members = groups | {"world": list(range(size))}
    events = [
        ("message", generator.sample(range(size), 2)) if name is None else (name, members[name])
        for name in generator.choices([None, None, *members], k=generator.randint(1, 60))
    ]
    return groups, [*events, ("world", members["world"])]


class _Rank:
    def __init__(self, number, groups):
        self.number, self.waits, self.recent = number, (), []
        self.counts = {name: Counts() for name, members in groups.items() if number in members}
        self.counts["world"] = Counts()
        self.traffic = defaultdict(Counter)

    def enter(self, comm, members, completes, op="allreduce"):
        if comm == "message":
            sending, peer = members[0] == self.number, sum(members) - self.number
            column = "sent" if sending else "receives_posted"
            self.traffic[peer][column] += 1
            self.traffic[peer]["received"] += completes and not sending
            op, kind = ("send", Kind.SEND) if sending else ("recv", Kind.RECEIVE)
            call = Call(op, self.traffic[peer][column], kind=kind, peer=peer, tag=0)
        else:
            seq = self.counts[comm].entered + 1
            self.counts[comm] = Counts(seq, seq - (not completes))
            call = Call(op, seq, comm=comm, kind=Kind.COLLECTIVE)
        self.recent.append(call)
        self.waits = () if completes else (call,)

    def snapshot(self, **state):
        traffic = {peer: Traffic(**columns) for peer, columns in self.traffic.items()}
        evidence = {"counts": self.counts, "traffic": traffic, "waits": self.waits}
        return RankSnapshot(self.number, recent=tuple(self.recent), **evidence, **state)


def generate(generator, fault):
    """Return the job and its culprit. Without a fault, ranks are caught at random points."""
    size = generator.randint(3, 40)
    groups, events = _program(generator, size)
    ranks = [_Rank(number, groups) for number in range(size)]
    places = [i for i, event in enumerate(events) if fault != "mismatch" or event[0] != "message"]
    place = generator.choice(places)
    culprit = generator.choice(events[place][1])
    halts = {culprit: place}
    if fault is None:
        some = generator.sample(range(size), generator.randint(0, 3))
        halts = {number: generator.randrange(len(events)) for number in some}

    for index, (comm, members) in enumerate(events):
        present = [n for n in members if not ranks[n].waits and index < halts.get(n, len(events))]
        for number in present:
            ranks[number].enter(comm, members, completes=len(present) == len(members))
        if fault == "mismatch" and index == place:
            ranks[culprit].enter(comm, members, completes=False, op="bcast")

    states = {
        "stopped": {"stopped": True},
        "crashed": {"alive": False},
        "exited": {"finalising": True},
    }

    def state(rank):
        if rank.number in halts:
            return states.get(fault, {})
        return {"finalising": not rank.waits}

    return JobSnapshot(size, {r.number: r.snapshot(**state(r)) for r in ranks}, groups), culprit
