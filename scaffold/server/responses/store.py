"""Recent responses, for clients that name one in place of sending the conversation again."""

from collections import OrderedDict

from pydantic import BaseModel, TypeAdapter

from scaffold.server.errors import ApiError
from scaffold.server.responses.body import ResponseBody
from scaffold.server.responses.items import Item, Reference
from scaffold.server.wire import Json, dump

_ITEMS = TypeAdapter(list[Item])


class _Record(BaseModel):
    asked: list[Item]
    response: Json

    @property
    def answered(self) -> list[Item]:
        return _ITEMS.validate_python(self.response["output"])


def item_id(kind: str, response_id: str, index: int) -> str:
    """An item's id names its response, so that a reference needs no index of its own."""
    return f"{kind}_{response_id.removeprefix('resp_')}_{index}"


class Store:
    """Holds at most `capacity` bytes, in memory only, and forgets the least recently used first.

    A record has its whole conversation, so it stays of use when an earlier one is forgotten.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._records = OrderedDict[str, bytes]()
        self._size = 0

    def keep(self, asked: list[Item], response: Json) -> None:
        record = dump({"asked": asked, "response": response})
        if len(record) > self._capacity:
            return
        self._records[response["id"]] = record
        self._size += len(record)
        while self._size > self._capacity:
            self._size -= len(self._records.popitem(last=False)[1])

    def response(self, id: str) -> Json:
        return self._record(id).response

    def delete(self, id: str) -> None:
        self._record(id)
        self._size -= len(self._records.pop(id))

    def conversation(self, body: ResponseBody, limit: int) -> list[Item]:
        """The request's items, with all that it refers to, which may take `limit` bytes."""
        items: list[Item] = []
        if body.previous_response_id is not None:
            record = self._record(body.previous_response_id, "previous_response_id")
            items = [*record.asked, *record.answered]
        size = len(dump(items))
        outputs: dict[str, list[Json]] = {}
        for item in body.input:
            if isinstance(item, Reference):
                stored = self._referred(item.id, outputs)
                size += len(dump(stored))
                items += _ITEMS.validate_python([stored])
            else:
                items.append(item)
            if size > limit:
                break
        if size > limit:
            raise ApiError(
                413, f"The stored conversation is larger than the limit of {limit} bytes."
            )
        return items

    def _referred(self, id: str, outputs: dict[str, list[Json]]) -> Json:
        """`outputs` keeps the responses that were read, since several items may be of one."""
        response_id = "resp_" + id.partition("_")[2].partition("_")[0]
        if response_id in self._records and response_id not in outputs:
            outputs[response_id] = self.response(response_id)["output"]
        for item in outputs.get(response_id, ()):
            if item["id"] == id:
                return item
        raise _not_found("item", id, "input")

    def _record(self, id: str, param: str | None = None) -> _Record:
        if id not in self._records:
            raise _not_found("response", id, param)
        self._records.move_to_end(id)
        return _Record.model_validate_json(self._records[id])


def _not_found(kind: str, id: str, param: str | None) -> ApiError:
    message = (
        f"There is no stored {kind} {id[:100]!r}. The server keeps only recent responses, and "
        "none from before a restart. Send the whole conversation as input."
    )
    code = "previous_response_not_found" if param == "previous_response_id" else None
    return ApiError(404, message, param=param, code=code)
