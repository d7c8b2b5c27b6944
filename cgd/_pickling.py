"""Pickles name a class by its public name, so that its module can move."""

import sys
from typing import Any, SupportsIndex


class PicklesByPublicName:
    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        package, class_name = sys.modules["cgd"], type(self).__name__
        if getattr(package, class_name, None) is not type(self):  # a user's subclass
            return super().__reduce_ex__(protocol)
        return package.create_instance, (class_name,), self.__getstate__()
