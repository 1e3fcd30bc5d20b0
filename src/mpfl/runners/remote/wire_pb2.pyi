from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("number", "downlink", "form", "checksum", "ask", "report", "identify", "open", "save", "restore", "release", "welcome", "waiting", "finish")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DOWNLINK_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    ASK_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    IDENTIFY_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    number: int
    downlink: bytes
    form: str
    checksum: int
    ask: Ask
    report: Report
    identify: Identify
    open: Open
    save: Save
    restore: Restore
    release: Release
    welcome: Welcome
    waiting: Waiting
    finish: Finish
    def __init__(self, number: _Optional[int] = ..., downlink: _Optional[bytes] = ..., form: _Optional[str] = ..., checksum: _Optional[int] = ..., ask: _Optional[_Union[Ask, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., identify: _Optional[_Union[Identify, _Mapping]] = ..., open: _Optional[_Union[Open, _Mapping]] = ..., save: _Optional[_Union[Save, _Mapping]] = ..., restore: _Optional[_Union[Restore, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("number", "payload", "undefined", "trouble", "hello", "form", "peer", "reason", "player")
    class Trouble(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[Reply.Trouble]
        STATE_LOST: _ClassVar[Reply.Trouble]
        DRIFTED: _ClassVar[Reply.Trouble]
        NO_SNAPSHOT: _ClassVar[Reply.Trouble]
        DECLINED: _ClassVar[Reply.Trouble]
        FAILED: _ClassVar[Reply.Trouble]
    NONE: Reply.Trouble
    STATE_LOST: Reply.Trouble
    DRIFTED: Reply.Trouble
    NO_SNAPSHOT: Reply.Trouble
    DECLINED: Reply.Trouble
    FAILED: Reply.Trouble
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    UNDEFINED_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    PLAYER_FIELD_NUMBER: _ClassVar[int]
    number: int
    payload: bytes
    undefined: bool
    trouble: Reply.Trouble
    hello: Hello
    form: str
    peer: Peer
    reason: str
    player: int
    def __init__(self, number: _Optional[int] = ..., payload: _Optional[bytes] = ..., undefined: bool = ..., trouble: _Optional[_Union[Reply.Trouble, str]] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., form: _Optional[str] = ..., peer: _Optional[_Union[Peer, _Mapping]] = ..., reason: _Optional[str] = ..., player: _Optional[int] = ...) -> None: ...

class Ask(_message.Message):
    __slots__ = ("round", "task", "form", "size", "tol", "hold")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    TOL_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    round: int
    task: int
    form: str
    size: float
    tol: float
    hold: bool
    def __init__(self, round: _Optional[int] = ..., task: _Optional[int] = ..., form: _Optional[str] = ..., size: _Optional[float] = ..., tol: _Optional[float] = ..., hold: bool = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("present", "peers", "save")
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    present: _containers.RepeatedScalarFieldContainer[int]
    peers: _containers.RepeatedCompositeFieldContainer[Peer]
    save: Save
    def __init__(self, present: _Optional[_Iterable[int]] = ..., peers: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ..., save: _Optional[_Union[Save, _Mapping]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: int
    def __init__(self, run: _Optional[int] = ...) -> None: ...

class Identify(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Open(_message.Message):
    __slots__ = ("start", "reference", "first_round", "stage", "handed_over", "peers")
    START_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROUND_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    HANDED_OVER_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    start: bytes
    reference: bytes
    first_round: int
    stage: _containers.RepeatedScalarFieldContainer[str]
    handed_over: bool
    peers: _containers.RepeatedCompositeFieldContainer[Peer]
    def __init__(self, start: _Optional[bytes] = ..., reference: _Optional[bytes] = ..., first_round: _Optional[int] = ..., stage: _Optional[_Iterable[str]] = ..., handed_over: bool = ..., peers: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("key", "signature", "certificate")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    signature: bytes
    certificate: bytes
    def __init__(self, key: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., certificate: _Optional[bytes] = ...) -> None: ...

class Save(_message.Message):
    __slots__ = ("mark", "keep", "run")
    MARK_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    mark: int
    keep: _containers.RepeatedScalarFieldContainer[int]
    run: int
    def __init__(self, mark: _Optional[int] = ..., keep: _Optional[_Iterable[int]] = ..., run: _Optional[int] = ...) -> None: ...

class Restore(_message.Message):
    __slots__ = ("mark", "run")
    MARK_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    mark: int
    run: int
    def __init__(self, mark: _Optional[int] = ..., run: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "game", "max_rounds")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    GAME_FIELD_NUMBER: _ClassVar[int]
    MAX_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    game: str
    max_rounds: int
    def __init__(self, protocol: _Optional[int] = ..., game: _Optional[str] = ..., max_rounds: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("game", "public_seed")
    GAME_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_SEED_FIELD_NUMBER: _ClassVar[int]
    game: str
    public_seed: int
    def __init__(self, game: _Optional[str] = ..., public_seed: _Optional[int] = ...) -> None: ...

class Waiting(_message.Message):
    __slots__ = ("players",)
    PLAYERS_FIELD_NUMBER: _ClassVar[int]
    players: str
    def __init__(self, players: _Optional[str] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("status", "run", "header", "payload")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    status: str
    run: int
    header: str
    payload: bytes
    def __init__(self, status: _Optional[str] = ..., run: _Optional[int] = ..., header: _Optional[str] = ..., payload: _Optional[bytes] = ...) -> None: ...
