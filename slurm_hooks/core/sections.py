"""What the config's sections are made of. A description is what an error asks for."""

from typing import Annotated, NewType

from msgspec import Meta, Struct


class Section(Struct, frozen=True):
    pass


Duration = NewType("Duration", float)  # seconds, written with a unit
Command = NewType("Command", str)  # quoted as for a shell, which does not run it

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Price = Annotated[float, Meta(gt=0, lt=1e6, description="a number above 0, such as 2.50")]
Percent = Annotated[int, Meta(ge=0, le=100, extra={"unit": "%"})]
Hours = Annotated[int, Meta(ge=1, extra={"unit": "h"})]
Celsius = Annotated[
    int, Meta(ge=0, extra={"unit": "C"}, description="whole degrees Celsius, such as 85 or 85C")
]
Mebibytes = Annotated[
    int, Meta(ge=0, extra={"unit": "MiB"}, description="a size, such as 512MiB or 2G")
]
Share = Annotated[
    float,
    Meta(gt=0, lt=1, extra={"unit": "share"}, description="between 0 and 1, such as 0.25 or 25%"),
]
Name = Annotated[str, Meta(pattern=r"^[^\s,;#$]*$", description="a single name")]
# Not two paths, and not slurm.conf's %n or a shell's $NAME, which would be taken as they stand.
AbsolutePath = Annotated[
    str,
    Meta(
        pattern=r"^(?!.*(?: /|[,;]$|%[nh]\b|\$[{A-Z]|\{(?!node\})))(?:/|$)",
        description="an absolute path",
    ),
]
