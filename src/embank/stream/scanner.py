"""Takes snapshots to the log, and trims what they make needless. It has its own thread, so it holds no delta up."""

from torch.profiler import record_function

from embank.stream.head import Head, Servable
from embank.stream.message import Kind, Label
from embank.stream.sender import Scan, Sender, Stopped
from embank.stream.wholes import newest_whole_in

_SYNC_BYTES = 256 << 20  # of a snapshot, so that little waits to be written at its end


class Scanner:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    def run(self) -> None:
        """The scan thread: writes each snapshot that is put in `sender.scan`, until the sender stops."""
        sender = self._sender
        while True:
            with sender.changed:
                sender.changed.wait_for(lambda: sender.stopped or sender.scan)
                if sender.stopped or not (scan := sender.scan):
                    return
            try:
                with record_function("embank.publish.snapshot"):
                    self._scan(scan)
            except Exception as error:
                with sender.changed:
                    if sender.scan is scan and not isinstance(error, Stopped):
                        sender.error, sender.asked = error, False
            with sender.changed:
                sender.scan, scan = None if sender.scan is scan else sender.scan, None
                sender.changed.notify_all()

    def _scan(self, scan: Scan) -> None:
        """Writes the parts, waits for the deltas that cover the scan, names the snapshot in the head, and trims."""
        (_, run, base, _), lane, count = scan.label, scan.label.lane, 0
        sender = self._sender

        def go_on() -> None:
            if sender.stopped or sender.scan is not scan:
                raise Stopped

        def committed(head: Head | None) -> Head:
            go_on()
            assert head and scan.end is not None
            earlier = next((one for one in head.servables if one.snapshot == needed), None)
            return head._replace(servable=Servable(run, base, scan.end, head.version, sender.span), earlier=earlier)

        if (head := sender.head) and head.earlier and self._needed() != head.earlier.snapshot:
            sender.announce(lambda head: head and head._replace(earlier=None))
        self._sweep()
        for data in scan.parts:
            go_on()
            sender.persist(lambda: sender.log.append(lane, base, count, data))  # noqa: B023
            if (scan.size + len(data)) // _SYNC_BYTES > scan.size // _SYNC_BYTES:
                self._sync(base)
            with sender.changed:
                count, scan.size = count + 1, scan.size + len(data)
                sender.changed.notify_all()
        with sender.changed:
            scan.end = scan.covering()
            while not (sender.head and sender.head.run == run and sender.head.version >= scan.end):
                go_on()
                sender.changed.wait()
        self._sync(base)
        if sender.persist(lambda: sender.log.count(lane)) != count:  # the log has lost some
            sender.asked = True
            raise Stopped
        before, needed = sender.servable, self._needed() if sender.span else None
        sender.announce(committed)
        sender.snapshot_size, sender.asked = scan.size, False
        self._sweep()
        if before:  # a replica that is a little behind still finds its deltas
            oldest = needed.version if needed and needed.run == run else before.base
            sender.persist(lambda: sender.log.trim(before.delta(0).lane, oldest), patient=True)

    def _needed(self) -> Label | None:
        """This rank's snapshot that must stay: that of the newest version which all ranks have, or else its oldest."""
        sender = self._sender
        if not ((head := sender.head) and head.servables):
            return None
        whole = sender.persist(lambda: newest_whole_in(sender.whole_log), patient=True)
        return (whole[sender.rank] if sender.rank < len(whole) else head.servables[-1]).snapshot

    def _sweep(self) -> None:
        """Removes the lanes that no replica can use: older runs and snapshots, and those that were left unfinished."""
        sender = self._sender
        lanes = sender.persist(sender.log.lanes)
        with sender.changed:
            head, scan, runs = sender.head, sender.scan, sender.runs
        live = {Label(Kind.DELTA, run, 0).lane for run in runs} | ({scan.label.lane} if scan else set())
        for servable in head.servables if head else ():
            live |= {servable.snapshot.lane, servable.delta(0).lane}
        if dead := set(lanes) - live:
            self._sync(sender.next_version)  # or a power cut could leave a head that names them
            for lane in dead:
                sender.persist(lambda: sender.log.trim(lane), patient=True)  # noqa: B023

    def _sync(self, since: int) -> None:
        self._sender.persist(lambda: self._sender.log.sync(since), patient=True)
