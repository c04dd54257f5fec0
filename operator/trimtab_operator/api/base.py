"""Building blocks of the resource's models."""

import re
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

GROUP = "trimtab.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TrainingJob"
PLURAL = "trainingjobs"


class Model(BaseModel):
    """Snake case in Python, camel case on the wire. Field docstrings become descriptions."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        use_attribute_docstrings=True,
    )

    def to_wire(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Mode(StrEnum):
    AUTO = "Auto"
    RECOMMEND = "Recommend"
    DISABLED = "Disabled"


DURATION = r"[1-9][0-9]{0,5}[smh]([0-9]{1,5}[smh]){0,2}"
Duration = Annotated[str, Field(pattern=f"^{DURATION}$")]

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}


def seconds(duration: str) -> int:
    return sum(int(n) * _UNIT_SECONDS[unit] for n, unit in re.findall(r"(\d+)([smh])", duration))


def moment(unix_time: float) -> datetime:
    """A time as status stores it: in UTC, to the millisecond."""
    return datetime.fromtimestamp(round(unix_time, 3), UTC)
