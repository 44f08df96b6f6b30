from cudaep.device.interface import Device, Event, Stream
from cudaep.plan.steps import Launch

class Lane:
    stream: Stream
    events: list[Event]
    def __init__(self, device: Device, stream: Stream, events: list[Event]) -> None: ...
    def prepare(self, step: Launch) -> int: ...
