"""Local: every site trains alone. The site's twin is that very model, so nothing is left to do here."""

from fedekd_app.methods.base import Method
from fedekd_app.tensorfile import Tensors


class Local(Method):
    shares = "nothing"
    keeps_private = False

    def learn(self) -> None:
        pass

    def share(self) -> Tensors:
        return {}
