"""The base of robofeed's own transforms, whose attributes are their constructor's arguments."""


class Described:
    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"
