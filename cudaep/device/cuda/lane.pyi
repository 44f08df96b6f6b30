from cudaep.device import interface, lane
from cudaep.device.cuda.context import Context
from cudaep.device.cuda.loader import Loader

class Lane(lane.Lane):
    def __init__(
        self, context: Context, loader: Loader, stream: interface.Stream, events: list[interface.Event]
    ) -> None: ...
