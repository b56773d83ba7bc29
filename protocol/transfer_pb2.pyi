from protocol import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Ticket(_message.Message):
    __slots__ = ("lease", "address", "tokens", "blocks", "engine_state")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_STATE_FIELD_NUMBER: _ClassVar[int]
    lease: LeaseName
    address: str
    tokens: int
    blocks: _containers.RepeatedScalarFieldContainer[int]
    engine_state: bytes
    def __init__(self, lease: _Optional[_Union[LeaseName, _Mapping]] = ..., address: _Optional[str] = ..., tokens: _Optional[int] = ..., blocks: _Optional[_Iterable[int]] = ..., engine_state: _Optional[bytes] = ...) -> None: ...

class LeaseName(_message.Message):
    __slots__ = ("worker_id", "order_id")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    ORDER_ID_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    order_id: int
    def __init__(self, worker_id: _Optional[str] = ..., order_id: _Optional[int] = ...) -> None: ...

class PairRequest(_message.Message):
    __slots__ = ("worker_id", "layout")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    layout: _worker_pb2.KvLayout
    def __init__(self, worker_id: _Optional[str] = ..., layout: _Optional[_Union[_worker_pb2.KvLayout, _Mapping]] = ...) -> None: ...

class PairReply(_message.Message):
    __slots__ = ("nixl",)
    NIXL_FIELD_NUMBER: _ClassVar[int]
    nixl: NixlRegion
    def __init__(self, nixl: _Optional[_Union[NixlRegion, _Mapping]] = ...) -> None: ...

class NixlRegion(_message.Message):
    __slots__ = ("agent_metadata", "address", "gpu_index", "backend", "cuda_ipc_scope")
    AGENT_METADATA_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    GPU_INDEX_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    CUDA_IPC_SCOPE_FIELD_NUMBER: _ClassVar[int]
    agent_metadata: bytes
    address: int
    gpu_index: int
    backend: str
    cuda_ipc_scope: str
    def __init__(self, agent_metadata: _Optional[bytes] = ..., address: _Optional[int] = ..., gpu_index: _Optional[int] = ..., backend: _Optional[str] = ..., cuda_ipc_scope: _Optional[str] = ...) -> None: ...

class LendRequest(_message.Message):
    __slots__ = ("lease", "keys", "skip_blocks", "wait")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SKIP_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    lease: LeaseName
    keys: _containers.RepeatedScalarFieldContainer[int]
    skip_blocks: int
    wait: bool
    def __init__(self, lease: _Optional[_Union[LeaseName, _Mapping]] = ..., keys: _Optional[_Iterable[int]] = ..., skip_blocks: _Optional[int] = ..., wait: _Optional[bool] = ...) -> None: ...

class AdoptRequest(_message.Message):
    __slots__ = ("source", "layout", "keys", "kind", "lifetime", "retention", "tenant")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    source: _worker_pb2.KvSource
    layout: _worker_pb2.KvLayout
    keys: _containers.RepeatedScalarFieldContainer[int]
    kind: int
    lifetime: float
    retention: _worker_pb2.Retention
    tenant: str
    def __init__(self, source: _Optional[_Union[_worker_pb2.KvSource, _Mapping]] = ..., layout: _Optional[_Union[_worker_pb2.KvLayout, _Mapping]] = ..., keys: _Optional[_Iterable[int]] = ..., kind: _Optional[int] = ..., lifetime: _Optional[float] = ..., retention: _Optional[_Union[_worker_pb2.Retention, _Mapping]] = ..., tenant: _Optional[str] = ...) -> None: ...

class AdoptReply(_message.Message):
    __slots__ = ("copied_blocks", "has_room")
    COPIED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HAS_ROOM_FIELD_NUMBER: _ClassVar[int]
    copied_blocks: int
    has_room: bool
    def __init__(self, copied_blocks: _Optional[int] = ..., has_room: _Optional[bool] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("lease", "skip_blocks")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SKIP_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    lease: LeaseName
    skip_blocks: int
    def __init__(self, lease: _Optional[_Union[LeaseName, _Mapping]] = ..., skip_blocks: _Optional[int] = ...) -> None: ...

class BlockBytes(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class LeaseState(_message.Message):
    __slots__ = ("held",)
    HELD_FIELD_NUMBER: _ClassVar[int]
    held: bool
    def __init__(self, held: _Optional[bool] = ...) -> None: ...
