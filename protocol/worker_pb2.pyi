from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Feature(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FEATURE_UNSPECIFIED: _ClassVar[Feature]
    FEATURE_LOGPROBS: _ClassVar[Feature]
    FEATURE_PENALTIES: _ClassVar[Feature]
    FEATURE_LOGIT_BIAS: _ClassVar[Feature]
    FEATURE_GRAMMAR: _ClassVar[Feature]
    FEATURE_GRAMMAR_RESUME: _ClassVar[Feature]
    FEATURE_SEED: _ClassVar[Feature]
    FEATURE_FETCH: _ClassVar[Feature]
    FEATURE_MIN_P: _ClassVar[Feature]
    FEATURE_PROMPT_LOGPROBS: _ClassVar[Feature]
    FEATURE_LARK: _ClassVar[Feature]
    FEATURE_RETENTION: _ClassVar[Feature]
    FEATURE_LOCAL_ADAPTERS: _ClassVar[Feature]
FEATURE_UNSPECIFIED: Feature
FEATURE_LOGPROBS: Feature
FEATURE_PENALTIES: Feature
FEATURE_LOGIT_BIAS: Feature
FEATURE_GRAMMAR: Feature
FEATURE_GRAMMAR_RESUME: Feature
FEATURE_SEED: Feature
FEATURE_FETCH: Feature
FEATURE_MIN_P: Feature
FEATURE_PROMPT_LOGPROBS: Feature
FEATURE_LARK: Feature
FEATURE_RETENTION: Feature
FEATURE_LOCAL_ADAPTERS: Feature

class Commands(_message.Message):
    __slots__ = ("commands",)
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("start", "cancel", "release", "snapshot", "kv_ready", "drain")
    START_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    KV_READY_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    start: WorkOrder
    cancel: int
    release: int
    snapshot: bool
    kv_ready: KvReady
    drain: bool
    def __init__(self, start: _Optional[_Union[WorkOrder, _Mapping]] = ..., cancel: _Optional[int] = ..., release: _Optional[int] = ..., snapshot: _Optional[bool] = ..., kv_ready: _Optional[_Union[KvReady, _Mapping]] = ..., drain: _Optional[bool] = ...) -> None: ...

class WorkOrder(_message.Message):
    __slots__ = ("order_id", "packed_tokens", "prompt_tokens", "sampling", "prefill_only", "ticket", "cache_salt", "adapter", "grammar", "priority", "tenant", "due_in_ms", "kv_source", "awaits_kv", "expected_blocks", "load_limit", "reused_blocks", "retentions")
    ORDER_ID_FIELD_NUMBER: _ClassVar[int]
    PACKED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ONLY_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    DUE_IN_MS_FIELD_NUMBER: _ClassVar[int]
    KV_SOURCE_FIELD_NUMBER: _ClassVar[int]
    AWAITS_KV_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LOAD_LIMIT_FIELD_NUMBER: _ClassVar[int]
    REUSED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RETENTIONS_FIELD_NUMBER: _ClassVar[int]
    order_id: int
    packed_tokens: bytes
    prompt_tokens: int
    sampling: Sampling
    prefill_only: bool
    ticket: bytes
    cache_salt: str
    adapter: str
    grammar: Grammar
    priority: int
    tenant: str
    due_in_ms: float
    kv_source: KvSource
    awaits_kv: bool
    expected_blocks: int
    load_limit: LoadLimit
    reused_blocks: int
    retentions: _containers.RepeatedCompositeFieldContainer[Retention]
    def __init__(self, order_id: _Optional[int] = ..., packed_tokens: _Optional[bytes] = ..., prompt_tokens: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., prefill_only: _Optional[bool] = ..., ticket: _Optional[bytes] = ..., cache_salt: _Optional[str] = ..., adapter: _Optional[str] = ..., grammar: _Optional[_Union[Grammar, _Mapping]] = ..., priority: _Optional[int] = ..., tenant: _Optional[str] = ..., due_in_ms: _Optional[float] = ..., kv_source: _Optional[_Union[KvSource, _Mapping]] = ..., awaits_kv: _Optional[bool] = ..., expected_blocks: _Optional[int] = ..., load_limit: _Optional[_Union[LoadLimit, _Mapping]] = ..., reused_blocks: _Optional[int] = ..., retentions: _Optional[_Iterable[_Union[Retention, _Mapping]]] = ...) -> None: ...

class Retention(_message.Message):
    __slots__ = ("tokens", "duration_s", "share")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    DURATION_S_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    duration_s: int
    share: float
    def __init__(self, tokens: _Optional[int] = ..., duration_s: _Optional[int] = ..., share: _Optional[float] = ...) -> None: ...

class LoadLimit(_message.Message):
    __slots__ = ("queued_tokens", "pause_share")
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SHARE_FIELD_NUMBER: _ClassVar[int]
    queued_tokens: int
    pause_share: float
    def __init__(self, queued_tokens: _Optional[int] = ..., pause_share: _Optional[float] = ...) -> None: ...

class KvSource(_message.Message):
    __slots__ = ("worker_id", "address", "blocks", "is_computing")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    IS_COMPUTING_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    address: str
    blocks: int
    is_computing: bool
    def __init__(self, worker_id: _Optional[str] = ..., address: _Optional[str] = ..., blocks: _Optional[int] = ..., is_computing: _Optional[bool] = ...) -> None: ...

class KvReady(_message.Message):
    __slots__ = ("order_id", "token_id", "ticket")
    ORDER_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    order_id: int
    token_id: int
    ticket: bytes
    def __init__(self, order_id: _Optional[int] = ..., token_id: _Optional[int] = ..., ticket: _Optional[bytes] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_p", "top_k", "seed", "max_tokens", "min_tokens", "stop_token_ids", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "top_logprobs", "min_p", "seeded", "prompt_logprobs")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEEDED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_p: float
    top_k: int
    seed: int
    max_tokens: int
    min_tokens: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    top_logprobs: int
    min_p: float
    seeded: bool
    prompt_logprobs: bool
    def __init__(self, temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., max_tokens: _Optional[int] = ..., min_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., top_logprobs: _Optional[int] = ..., min_p: _Optional[float] = ..., seeded: _Optional[bool] = ..., prompt_logprobs: _Optional[bool] = ...) -> None: ...

class Grammar(_message.Message):
    __slots__ = ("json_object", "json_schema", "regex", "lark")
    JSON_OBJECT_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    REGEX_FIELD_NUMBER: _ClassVar[int]
    LARK_FIELD_NUMBER: _ClassVar[int]
    json_object: bool
    json_schema: str
    regex: str
    lark: str
    def __init__(self, json_object: _Optional[bool] = ..., json_schema: _Optional[str] = ..., regex: _Optional[str] = ..., lark: _Optional[str] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("hello", "starts", "order_ids", "token_ids", "logprobs", "endings", "snapshot", "events", "load", "orders_received", "accepted_drafts")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    ORDER_IDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ENDINGS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    ORDERS_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    starts: _containers.RepeatedCompositeFieldContainer[OrderStart]
    order_ids: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[TokenLogprobs]
    endings: _containers.RepeatedCompositeFieldContainer[Ending]
    snapshot: Snapshot
    events: _containers.RepeatedCompositeFieldContainer[BlockEvent]
    load: Load
    orders_received: int
    accepted_drafts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., starts: _Optional[_Iterable[_Union[OrderStart, _Mapping]]] = ..., order_ids: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[TokenLogprobs, _Mapping]]] = ..., endings: _Optional[_Iterable[_Union[Ending, _Mapping]]] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ..., events: _Optional[_Iterable[_Union[BlockEvent, _Mapping]]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., orders_received: _Optional[int] = ..., accepted_drafts: _Optional[_Iterable[int]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("worker_id", "pool", "role", "node", "pid", "layout", "max_context_tokens", "total_blocks", "features", "adapters", "address", "step_tokens", "max_sequences", "tokenizer_digest", "model_key", "adapter_ids", "replica_id")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MAX_CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    MODEL_KEY_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_IDS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_ID_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    pool: str
    role: str
    node: str
    pid: int
    layout: KvLayout
    max_context_tokens: int
    total_blocks: int
    features: _containers.RepeatedScalarFieldContainer[Feature]
    adapters: _containers.RepeatedScalarFieldContainer[str]
    address: str
    step_tokens: int
    max_sequences: int
    tokenizer_digest: str
    model_key: str
    adapter_ids: _containers.RepeatedScalarFieldContainer[str]
    replica_id: str
    def __init__(self, worker_id: _Optional[str] = ..., pool: _Optional[str] = ..., role: _Optional[str] = ..., node: _Optional[str] = ..., pid: _Optional[int] = ..., layout: _Optional[_Union[KvLayout, _Mapping]] = ..., max_context_tokens: _Optional[int] = ..., total_blocks: _Optional[int] = ..., features: _Optional[_Iterable[_Union[Feature, str]]] = ..., adapters: _Optional[_Iterable[str]] = ..., address: _Optional[str] = ..., step_tokens: _Optional[int] = ..., max_sequences: _Optional[int] = ..., tokenizer_digest: _Optional[str] = ..., model_key: _Optional[str] = ..., adapter_ids: _Optional[_Iterable[str]] = ..., replica_id: _Optional[str] = ...) -> None: ...

class KvLayout(_message.Message):
    __slots__ = ("engine", "model", "revision", "kv_dtype", "block_tokens", "block_bytes", "details")
    class DetailsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    KV_DTYPE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    engine: str
    model: str
    revision: str
    kv_dtype: str
    block_tokens: int
    block_bytes: int
    details: _containers.ScalarMap[str, str]
    def __init__(self, engine: _Optional[str] = ..., model: _Optional[str] = ..., revision: _Optional[str] = ..., kv_dtype: _Optional[str] = ..., block_tokens: _Optional[int] = ..., block_bytes: _Optional[int] = ..., details: _Optional[_Mapping[str, str]] = ...) -> None: ...

class OrderStart(_message.Message):
    __slots__ = ("order_id", "cached_tokens", "transferred_tokens", "transport", "queue_ms", "prefill_ms", "transfer_ms", "copy_ms", "transfer_failed", "prompt_logprobs")
    ORDER_ID_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERRED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    QUEUE_MS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_MS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_MS_FIELD_NUMBER: _ClassVar[int]
    COPY_MS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FAILED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    order_id: int
    cached_tokens: int
    transferred_tokens: int
    transport: str
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    copy_ms: float
    transfer_failed: bool
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[TokenLogprobs]
    def __init__(self, order_id: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., transferred_tokens: _Optional[int] = ..., transport: _Optional[str] = ..., queue_ms: _Optional[float] = ..., prefill_ms: _Optional[float] = ..., transfer_ms: _Optional[float] = ..., copy_ms: _Optional[float] = ..., transfer_failed: _Optional[bool] = ..., prompt_logprobs: _Optional[_Iterable[_Union[TokenLogprobs, _Mapping]]] = ...) -> None: ...

class TokenLogprobs(_message.Message):
    __slots__ = ("logprob", "top_token_ids", "top_logprobs", "token_index")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_INDEX_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    token_index: int
    def __init__(self, logprob: _Optional[float] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., token_index: _Optional[int] = ...) -> None: ...

class Ending(_message.Message):
    __slots__ = ("order_id", "reason", "detail", "ticket")
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REASON_UNSPECIFIED: _ClassVar[Ending.Reason]
        STOP: _ClassVar[Ending.Reason]
        LENGTH: _ClassVar[Ending.Reason]
        HANDED_OFF: _ClassVar[Ending.Reason]
        BUSY: _ClassVar[Ending.Reason]
        REJECTED: _ClassVar[Ending.Reason]
        FAILED: _ClassVar[Ending.Reason]
        CONFLICT: _ClassVar[Ending.Reason]
    REASON_UNSPECIFIED: Ending.Reason
    STOP: Ending.Reason
    LENGTH: Ending.Reason
    HANDED_OFF: Ending.Reason
    BUSY: Ending.Reason
    REJECTED: Ending.Reason
    FAILED: Ending.Reason
    CONFLICT: Ending.Reason
    ORDER_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    order_id: int
    reason: Ending.Reason
    detail: str
    ticket: bytes
    def __init__(self, order_id: _Optional[int] = ..., reason: _Optional[_Union[Ending.Reason, str]] = ..., detail: _Optional[str] = ..., ticket: _Optional[bytes] = ...) -> None: ...

class BlockEvent(_message.Message):
    __slots__ = ("number", "removed", "stored", "host_removed", "host_stored")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    HOST_REMOVED_FIELD_NUMBER: _ClassVar[int]
    HOST_STORED_FIELD_NUMBER: _ClassVar[int]
    number: int
    removed: _containers.RepeatedScalarFieldContainer[int]
    stored: _containers.RepeatedScalarFieldContainer[int]
    host_removed: _containers.RepeatedScalarFieldContainer[int]
    host_stored: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, number: _Optional[int] = ..., removed: _Optional[_Iterable[int]] = ..., stored: _Optional[_Iterable[int]] = ..., host_removed: _Optional[_Iterable[int]] = ..., host_stored: _Optional[_Iterable[int]] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("next_event", "keys", "host_keys")
    NEXT_EVENT_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    HOST_KEYS_FIELD_NUMBER: _ClassVar[int]
    next_event: int
    keys: _containers.RepeatedScalarFieldContainer[int]
    host_keys: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, next_event: _Optional[int] = ..., keys: _Optional[_Iterable[int]] = ..., host_keys: _Optional[_Iterable[int]] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("active_requests", "queued_tokens", "used_blocks", "cached_blocks", "wanted_blocks", "leases", "computed_prompt_tokens", "preemptions", "received_bytes", "copy_s", "queued_attention", "context_tokens", "step_costs", "token_gap_s", "state", "pause_share", "deferrable_tokens", "transfers", "drafted_tokens", "accepted_draft_tokens", "loaded_adapters", "host_blocks", "restored_tokens", "routers", "unread_tokens")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        READY: _ClassVar[Load.State]
        DRAINING: _ClassVar[Load.State]
        LEAVING: _ClassVar[Load.State]
        STUCK: _ClassVar[Load.State]
    READY: Load.State
    DRAINING: Load.State
    LEAVING: Load.State
    STUCK: Load.State
    ACTIVE_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    USED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CACHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WANTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    COPY_S_FIELD_NUMBER: _ClassVar[int]
    QUEUED_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEP_COSTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_GAP_S_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SHARE_FIELD_NUMBER: _ClassVar[int]
    DEFERRABLE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOADED_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RESTORED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ROUTERS_FIELD_NUMBER: _ClassVar[int]
    UNREAD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    active_requests: int
    queued_tokens: int
    used_blocks: int
    cached_blocks: int
    wanted_blocks: int
    leases: int
    computed_prompt_tokens: int
    preemptions: int
    received_bytes: int
    copy_s: float
    queued_attention: int
    context_tokens: int
    step_costs: StepCosts
    token_gap_s: float
    state: Load.State
    pause_share: float
    deferrable_tokens: int
    transfers: _containers.RepeatedCompositeFieldContainer[TransferTotals]
    drafted_tokens: int
    accepted_draft_tokens: int
    loaded_adapters: _containers.RepeatedScalarFieldContainer[str]
    host_blocks: int
    restored_tokens: int
    routers: int
    unread_tokens: int
    def __init__(self, active_requests: _Optional[int] = ..., queued_tokens: _Optional[int] = ..., used_blocks: _Optional[int] = ..., cached_blocks: _Optional[int] = ..., wanted_blocks: _Optional[int] = ..., leases: _Optional[int] = ..., computed_prompt_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., received_bytes: _Optional[int] = ..., copy_s: _Optional[float] = ..., queued_attention: _Optional[int] = ..., context_tokens: _Optional[int] = ..., step_costs: _Optional[_Union[StepCosts, _Mapping]] = ..., token_gap_s: _Optional[float] = ..., state: _Optional[_Union[Load.State, str]] = ..., pause_share: _Optional[float] = ..., deferrable_tokens: _Optional[int] = ..., transfers: _Optional[_Iterable[_Union[TransferTotals, _Mapping]]] = ..., drafted_tokens: _Optional[int] = ..., accepted_draft_tokens: _Optional[int] = ..., loaded_adapters: _Optional[_Iterable[str]] = ..., host_blocks: _Optional[int] = ..., restored_tokens: _Optional[int] = ..., routers: _Optional[int] = ..., unread_tokens: _Optional[int] = ...) -> None: ...

class TransferTotals(_message.Message):
    __slots__ = ("transport", "received_bytes", "copy_s", "is_slow")
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    COPY_S_FIELD_NUMBER: _ClassVar[int]
    IS_SLOW_FIELD_NUMBER: _ClassVar[int]
    transport: str
    received_bytes: int
    copy_s: float
    is_slow: bool
    def __init__(self, transport: _Optional[str] = ..., received_bytes: _Optional[int] = ..., copy_s: _Optional[float] = ..., is_slow: _Optional[bool] = ...) -> None: ...

class StepCosts(_message.Message):
    __slots__ = ("step_s", "context_token_s", "prefill_token_s", "attention_s", "restore_token_s", "experts_s", "expert_fraction")
    STEP_S_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_S_FIELD_NUMBER: _ClassVar[int]
    RESTORE_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_S_FIELD_NUMBER: _ClassVar[int]
    EXPERT_FRACTION_FIELD_NUMBER: _ClassVar[int]
    step_s: float
    context_token_s: float
    prefill_token_s: float
    attention_s: float
    restore_token_s: float
    experts_s: float
    expert_fraction: float
    def __init__(self, step_s: _Optional[float] = ..., context_token_s: _Optional[float] = ..., prefill_token_s: _Optional[float] = ..., attention_s: _Optional[float] = ..., restore_token_s: _Optional[float] = ..., experts_s: _Optional[float] = ..., expert_fraction: _Optional[float] = ...) -> None: ...
