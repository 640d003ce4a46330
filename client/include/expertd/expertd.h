/* The C interface of libexpertd: dispatch and combine through a node's daemon.
 *
 * A struct that begins with `size` grows only at its end. Zero it, set `size` to its sizeof, and
 * fill in what you need: zero is the default of every field.
 *
 * Operations are collective: every rank of a group issues the same ones in the same order on each
 * lane. Two threads may use one group at once, each on a lane of its own. Each then asks for its
 * own failures, with expertd_quiet_lane() and expertd_check_lane().
 *
 * On the CUDA backend every buffer is device memory, and an operation is queued on `stream`. On the
 * CPU backend every buffer is host memory, and an operation or its half has ended when its
 * call returns. On
 * both, the call's own result says only whether the operation was accepted. A refused operation
 * changes nothing and no peer learns of it. Failures of accepted ones come from expertd_quiet() and
 * expertd_check().
 *
 * An output may overlap an input that the call only sends: in a dispatch `x`, `x_scales`, `ids` and
 * `weights`, and in a combine `x` and `x_weights`. The rows must then go in one round. A combine's
 * `out` may also be one of its biases. Any other overlap with an output or a handle is refused. */
#ifndef EXPERTD_EXPERTD_H_
#define EXPERTD_EXPERTD_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define EXPERTD_API __attribute__((visibility("default")))

/** The numbers are those of gRPC's and Abseil's status codes. */
typedef enum expertd_code {
  EXPERTD_OK = 0,
  EXPERTD_CANCELLED = 1,
  EXPERTD_UNKNOWN = 2,
  EXPERTD_INVALID_ARGUMENT = 3,
  EXPERTD_DEADLINE_EXCEEDED = 4,
  EXPERTD_NOT_FOUND = 5,
  EXPERTD_ALREADY_EXISTS = 6,
  EXPERTD_PERMISSION_DENIED = 7,
  EXPERTD_RESOURCE_EXHAUSTED = 8,
  EXPERTD_FAILED_PRECONDITION = 9,
  EXPERTD_ABORTED = 10,
  EXPERTD_OUT_OF_RANGE = 11,
  EXPERTD_UNIMPLEMENTED = 12,
  EXPERTD_INTERNAL = 13,
  EXPERTD_UNAVAILABLE = 14,
  EXPERTD_DATA_LOSS = 15,
  EXPERTD_UNAUTHENTICATED = 16
} expertd_code;

typedef enum expertd_backend { EXPERTD_BACKEND_CPU = 0, EXPERTD_BACKEND_CUDA = 1 } expertd_backend;

/** Who runs a command that comes by doorbell. */
typedef enum expertd_placement {
  EXPERTD_PLACEMENT_AUTO = 0,
  /** A kernel on the worker's own stream. Buffers may lie anywhere. */
  EXPERTD_PLACEMENT_INLINE = 1,
  /** The engine's persistent kernel. Buffers may lie anywhere: the library shares each allocation
   * with the engine when a call first names it, and stages those that cannot be shared. It
   * also serves a worker that can open no GPU but its own. */
  EXPERTD_PLACEMENT_DAEMON = 2
} expertd_placement;

/** How commands leave the worker. */
typedef enum expertd_entry {
  /** From the worker's stream, with no RPC. CUDA graphs can capture it. */
  EXPERTD_ENTRY_DOORBELL = 0,
  /** By the Launch RPC, to the engine. The call waits for `stream`, then for the operation. Buffers
   * are as in EXPERTD_PLACEMENT_DAEMON. */
  EXPERTD_ENTRY_GRPC = 1
} expertd_entry;

/** What a group does when it loses a rank. */
typedef enum expertd_policy {
  /** The operation fails on every rank, as does each later one until expertd_reset(). */
  EXPERTD_POLICY_FAIL = 0,
  /** The others go on without it. Every call states `max_tokens`, which must fit one slot. */
  EXPERTD_POLICY_MASK = 1
} expertd_policy;

/** The order of the rows that a dispatch delivers. Within it they go by source rank, then token. */
typedef enum expertd_layout {
  /** [capacity][hidden]: one row for each token that chose any of this rank's experts. */
  EXPERTD_LAYOUT_TOKEN = 0,
  /** [local experts][ranks * max_tokens][hidden]: one row for each token that chose the expert. */
  EXPERTD_LAYOUT_EXPERT = 1,
  /** [capacity][hidden]: the rows of the expert layout without its gaps. Each expert's begin at the
   * next multiple of `alignment`; the rows up to there are the previous expert's padding. */
  EXPERTD_LAYOUT_EXPANDED = 2
} expertd_layout;

/** What a dispatch takes and delivers. FP8 is E4M3; a value is its byte times its block's scale. */
typedef enum expertd_format {
  EXPERTD_FORMAT_BF16 = 0,
  /** FP8 rows and their scales, delivered as they are. */
  EXPERTD_FORMAT_FP8 = 1,
  /** BF16 rows, delivered as FP8 with one FP32 scale for each 128 values. With `largest` as the
   * block's largest magnitude, but at least 1e-4, the scale is largest / 448 and a byte is
   * value * (448 / largest), rounded to nearest even. A block with Inf or NaN becomes all NaN. */
  EXPERTD_FORMAT_CAST_FP8 = 2,
  /** The same, with the scale rounded up to a power of two, and a byte of value / scale. */
  EXPERTD_FORMAT_CAST_FP8_POW2 = 3,
  /** Rows of `hidden` bytes and exactly `scale_words` words of scales, which may be none. Both are
   * delivered as they are, so any encoding travels: NVFP4, MXFP8 or FP32. */
  EXPERTD_FORMAT_BYTES = 4,
  /** BF16 rows, delivered as E2M1, two values in a byte with the first in its low half, and one
   * E4M3 scale for each 16 values, four in a word. `hidden` is a multiple of 16, and `x_scales` is
   * one float, `global`. The scale is global * (largest / 6) and a value is value * (global /
   * scale), both rounded to nearest even and saturated. A block whose scale is 0 has values of 0,
   * as has one with Inf or NaN, whose scale is NaN. */
  EXPERTD_FORMAT_CAST_NVFP4 = 5
} expertd_format;

/** How delivered scales are stored. `rows` is `capacity`, or in the expert layout that of one
 * expert; that layout repeats the pattern for each local expert. */
typedef enum expertd_scale_layout {
  /** float [rows][scale words] */
  EXPERTD_SCALES_BY_ROW = 0,
  /** float [scale words][rows] */
  EXPERTD_SCALES_BY_COLUMN = 1,
  /** uint8 [ceil(scale words / 4)][rows][4]: the exponent of each power-of-two scale. */
  EXPERTD_SCALES_UE8M0 = 2,
  /** word [ceil(rows / 128)][scale words][32][4], with row r at [r / 128][][r % 32][r % 128 / 32],
   * as Blackwell's block-scaled products read them. Staging may change the words of unused rows. */
  EXPERTD_SCALES_TILED = 3
} expertd_scale_layout;

/** Which unused rows of the expanded layout a dispatch clears: `out`, `out_scales` and
 * `out_weights` get 0 there, and `out_tokens` gets -1. */
typedef enum expertd_padding {
  /** None. Staging may leave anything in an expert's padding. */
  EXPERTD_PADDING_NONE = 0,
  /** Each expert's padding. */
  EXPERTD_PADDING_ZERO = 1,
  /** Those, and all rows behind the last expert. */
  EXPERTD_PADDING_ZERO_ALL = 2
} expertd_padding;

/** The order of a combine's additions, which decides the last bit of a sum. */
typedef enum expertd_sum {
  /** As expertd_combine_args says. */
  EXPERTD_SUM_BIASES_LAST = 0,
  /** The biases, then the parts in the order in which the token's ids last name the ranks. */
  EXPERTD_SUM_BIASES_FIRST = 1,
  /** The biases, then weight * row by fused multiply-add in the order of the ids, with no parts and
   * one rounding. Every row crosses to the owner. In the token layout, where a row is a part, it is
   * EXPERTD_SUM_BIASES_FIRST. */
  EXPERTD_SUM_ROUND_ONCE = 2
} expertd_sum;

typedef enum expertd_phase {
  EXPERTD_PHASE_BOTH = 0,
  /** Publishes this rank's rows and waits for nobody. `x` is free once it has run. The lane's next
   * operation must be the receive half, with the same arguments. If a graph captures the halves of
   * a low-latency call on one stream with nothing in between, it gets one kernel for both.
   *
   * On one node under EXPERTD_POLICY_FAIL, a token-layout dispatch needs no `max_tokens` for this
   * if its own batch fits a slot. Its send half may have a `capacity` of 0 and no outputs, and its
   * receive half may get a larger `handle` that starts with the same bytes. */
  EXPERTD_PHASE_SEND = 1,
  EXPERTD_PHASE_RECEIVE = 2,
  /** A send half after which the engine may finish the operation while the caller computes. All
   * buffers are those of the receive half. Those that the call only sends are free once it has run,
   * and the others belong to the operation until the receive half has run. If that half is refused
   * because the rank is masked or cancelled, they belong to it until its stream has passed the
   * call. */
  EXPERTD_PHASE_START = 3
} expertd_phase;

typedef enum expertd_id_type { EXPERTD_IDS_INT32 = 0, EXPERTD_IDS_INT64 = 1 } expertd_id_type;

/** What all ranks of one operation agree on. Rank r holds experts / ranks consecutive experts, and
 * one more if r < experts % ranks. */
typedef struct expertd_shape {
  expertd_layout layout;
  expertd_format format;
  /** Values in a row: a multiple of 8, up to 32,768. */
  int32_t hidden;
  /** Experts in the whole group, up to 4,096. */
  int32_t experts;
  /** Ids for each token, up to 32. */
  int32_t topk;
  /** The most tokens that any rank sends. The expert layout and split calls need it; otherwise 0
   * states no maximum. */
  int32_t max_tokens;
  /** With EXPERTD_FORMAT_FP8 or _BYTES: 4-byte words of scales for each row, up to 2,048. For
   * FP8, 0 means ceil(hidden / 128). */
  int32_t scale_words;
} expertd_shape;

/** When and where an operation runs. */
typedef struct expertd_launch {
  /** A cudaStream_t. The CPU backend ignores it. */
  void* stream;
  /** 0 or 1. */
  int32_t lane;
  expertd_phase phase;
  /** SMs for an inline kernel; 0 means the group's. The persistent kernel always has the group's.
   */
  int32_t sms;
} expertd_launch;

typedef struct expertd_join_options {
  size_t size;
  /** The daemon's socket. NULL means $EXPERTD_SOCKET, else /run/expertd/expertd.sock. */
  const char* socket;
  /** The group's name: 1 to 128 bytes of UTF-8. */
  const char* group;
  int32_t rank;
  int32_t ranks;
  /** With CUDA, the rank lives on `device`. */
  expertd_backend backend;
  /** $EXPERTD_PLACEMENT (auto, inline or daemon) overrides it. */
  expertd_placement placement;
  expertd_entry entry;
  /** SMs that an operation occupies; 0 means 16. */
  int32_t sms;
  /** The size of each of the window's 4 * ranks slots; 0 means 256 MiB shared among them. A batch
   * that does not fit a slot goes in rounds. See expertd_slot_bytes(). All ranks give the same. */
  uint64_t slot_bytes;
  /** Room in the window for expertd_alloc(). All ranks give the same. */
  uint64_t heap_bytes;
  /** How long to wait for a peer, in the join and in each operation; 0 means the daemon's setting,
   * which is 100 s unless set. */
  int64_t timeout_ms;
  /** How long the persistent kernel stays resident with nothing to do; 0 means the daemon's
   * setting, and a negative value parks it after every command. */
  int64_t park_after_us;
  /** The sequence number of the first operation on each lane, below 2^47. All ranks give the same.
   */
  uint64_t first_sequence;
  /** Room to take at once for copies of the buffers that cannot be shared with the engine, half for
   * each lane. It grows by itself, so this serves only a caller that plans its memory. Inline
   * placement by doorbell takes none. See expertd_staging_bytes(). */
  uint64_t staging_bytes;
  /** All ranks give the same. */
  expertd_policy policy;
  /** How many messages of a pipeline may be in flight from one rank to another, up to 64; 0
   * means 2. All ranks give the same. */
  int32_t pipe_depth;
  /** The largest message of expertd_send(); 0 allows none. All ranks give the same. */
  uint64_t pipe_bytes;
  /** For a group that spans nodes: "host:port" of the peer service of any one member's daemon. All
   * ranks give the same. NULL means $EXPERTD_RENDEZVOUS, else the daemon's setting, else one node.
   */
  const char* rendezvous;
  /** "auto", or a transport's name. NULL means $EXPERTD_TRANSPORT, else the daemon's setting. */
  const char* transport;
  /** Nonzero: every operation takes the high-throughput protocol, and the window has no inboxes,
   * which saves up to 3 MiB for each slot. All ranks give the same. */
  int64_t high_throughput_only;
  /** NULL, or a word that lasts as long as the group. Once a signal handler or any thread has made
   * it nonzero, the join and every wait of this rank end within a second, and later calls fail with
   * EXPERTD_CANCELLED. Call expertd_leave() then. Other threads store to it atomically. */
  const int32_t* interrupt;
  /** A GPU's UUID, as in "GPU-8f6c0e1a-...". NULL means the calling thread's current device. */
  const char* device;
  /** With EXPERTD_POLICY_MASK, for workers that stop after a loss and then all reset. Just after a
   * loss, a rank that is in no operation is waited for only this long. It is then masked, and the
   * next reset waits for it. 0 means the timeout. All ranks give the same. */
  int64_t regroup_ms;
  /** With EXPERTD_POLICY_MASK: the group starts once this many ranks, from 0 on, have joined. The
   * others start absent, and come in later as replacements do. 0 means all. The first ranks give
   * the same, and so does a later one that may come before them. */
  int32_t initial_ranks;
  /** How many ranks a node is to hold, which places those that start absent: they fill the last
   * node, and then further ones. 0 means all on one node if the first ranks lie on one, and else as
   * many as the largest has. The first ranks give the same. */
  int32_t node_ranks;
  /** Nonzero, with EXPERTD_POLICY_MASK: in a group that runs, the join returns without waiting for
   * the others' reset. The rank then runs its operations with all others masked, so it can warm up
   * and capture graphs, until its own expertd_reset() brings it in. */
  int64_t standby;
} expertd_join_options;

typedef struct expertd_group_info {
  size_t size;
  int32_t rank;
  int32_t ranks;
  /** Never EXPERTD_PLACEMENT_AUTO. */
  expertd_placement placement;
  int32_t sms;
  /** Why this placement was taken. It lives as long as the group. */
  const char* placement_reason;
  uint64_t slot_bytes;
  uint64_t heap_bytes;
  uint64_t window_bytes;
  /** [ranks], in the backend's memory: the nanoseconds that this rank's operations have waited for
   * each rank since the join. Read it in stream order, and do not write it. */
  const uint64_t* waited_ns;
  /** [ranks], in the backend's memory, to be read likewise: 1 for each rank that this one's
   * operations have stopped waiting for, and 0 for the others. Under EXPERTD_POLICY_MASK the rank's
   * own entry becomes 1 when an operation finds that it can run no more until a reset. */
  const int32_t* masked;
  expertd_policy policy;
  int32_t nodes;
  /** The ranks of this node are consecutive. */
  int32_t first_local_rank;
  int32_t local_ranks;
  /** "" on one node, and why it was taken. They live as long as the group. */
  const char* transport;
  const char* transport_reason;
  /** "", or why the group will be far slower than it could be, and the remedy. */
  const char* warning;
} expertd_group_info;

/** Rows are 16-byte aligned buffers (`x`, `out`, `handle`, biases); the rest need the alignment of
 * their elements. A buffer of no elements may be NULL. "Rows" in the sizes below is `capacity` in
 * the token and expanded layouts, and [local experts][ranks * max_tokens] in the expert layout. */
typedef struct expertd_dispatch_args {
  size_t size;
  expertd_shape shape;
  expertd_launch launch;
  /** This rank's tokens; may be 0. */
  int32_t tokens;
  /** Token and expanded layouts: rows that the outputs can hold, padding included.
   * expertd_count() tells how many will come. */
  int32_t capacity;

  /** [tokens][hidden], BF16 or FP8. */
  const void* x;
  /** Bytes from one row of `x` to the next: a multiple of 16 (of 8 for FP8). 0 means dense. */
  int64_t x_stride;
  /** With EXPERTD_FORMAT_FP8 or _BYTES: [tokens][scale words]. With _CAST_NVFP4: one float. */
  const void* x_scales;
  /** Words from one row of `x_scales` to the next, and from one word of a row to the next. Both 0
   * means dense rows. */
  int64_t x_scales_row_stride;
  int64_t x_scales_word_stride;
  /** [tokens][topk] experts; -1 means none. */
  const void* ids;
  /** The type of `ids` and of `out_ids`. */
  expertd_id_type id_type;
  /** Nonzero: take the routing from `handle`, which an earlier dispatch filled and which stays as
   * it is. `ids` is not read. */
  int32_t reuse_handle;
  /** Optional, token and expanded layouts: [tokens][topk], delivered to `out_weights`. If any rank
   * has `out_weights`, every rank with tokens gives these. */
  const float* weights;

  /** expertd_handle_bytes() of the caller's memory, which receives the routing. It holds nothing
   * of the group's: keep any number, use each any number of times, and free it like any buffer. It
   * also serves after a reset, and in another group in which the same workers have the same ranks.
   * An operation fails unless each rank gives its own handle of one and the same dispatch. */
  void* handle;
  /** [rows][hidden], BF16 or FP8. Unused rows are left as they were. */
  void* out;
  /** With any format that has scales. */
  void* out_scales;
  expertd_scale_layout scale_layout;
  /** Optional, token layout: [rows][topk] local experts, with -1 for other ranks' experts and
   * throughout unused rows. */
  void* out_ids;
  /** Optional, token layout: [rows][topk], with 0 where `out_ids` has -1 in a used row. Expanded
   * layout: [rows], the sum of the weights of the ids that lead to the row. */
  float* out_weights;
  /** Optional: [rows], each row's index among its source's tokens. */
  int32_t* out_tokens;
  /** Optional: [local experts]. The expert's rows, of which a token that names it twice has
   * one. In the token layout, how often the expert is in `out_ids`. */
  int32_t* expert_counts;
  /** Optional: [ranks], the tokens from each source; in the expert layout [local experts][ranks],
   * the rows. A failed dispatch sets all counts to 0. */
  int32_t* source_counts;
  /** Optional: [ranks], 1 for each rank that the result goes without, and 0 for the others. */
  int32_t* missing;
  /** Optional, expanded layout: [2][local experts], where each expert's rows end and then where its
   * padding ends. In the token layout, the same for `expert_counts` rows of each expert. */
  int32_t* expert_ends;
  /** For the expanded layout and `expert_ends`: up to 4,096; 0 means 1. With `reuse_handle`, that
   * of the dispatch which filled the handle. */
  int32_t alignment;
  expertd_padding padding;
  /** A number of the caller's, not negative, which all ranks must give alike. It can stand for what
   * the library cannot see, such as the encoding of opaque rows or the number of the step. */
  int32_t tag;
  /** Token layout, nonzero: `out_weights` gets all of a token's weights, whatever their ids. */
  int32_t whole_weights;
  /** Nonzero: if the lane's last operation was a count that failed, this one does not run, and no
   * peer learns of it. A count fails on all ranks or on none, so they stay in step even if the
   * dispatch was queued before the counts had come, or if a peer made no count at all. */
  int32_t after_count;
  /** 0. */
  int32_t reserved;
} expertd_dispatch_args;

/** For each token, combine takes one BF16 part from each rank that received it, and adds the parts
 * in FP32, in the order in which the token's ids first name the ranks; then come the biases.
 *
 * Expert layout: a rank's part is the FP32 sum, by fused multiply-add in the order of the ids, of
 * weight * row for each id on that rank, rounded to BF16. Without `weights` each weight is 1.
 *
 * Expanded layout: the same, but without `weights` an id that repeats an earlier one has the weight
 * 0, so that each row counts once.
 *
 * Token layout: a rank's part is its row. With `weights` it is the row times the FP32 sum of the
 * weights of the token's ids on that rank, rounded to BF16.
 *
 * In those two layouts a weight, or a sum of weights, of -0 leaves its row out, whatever that
 * holds.
 *
 * Where a group spans nodes under EXPERTD_POLICY_FAIL, the parts of each node, the token's own too,
 * are first added in the same way and rounded to BF16. That sum stands where its first part would.
 * So a token's bits depend neither on its batch nor on the rank that sends it.
 *
 * All sums start from +0. A failed combine fills `out` with NaN. */
typedef struct expertd_combine_args {
  size_t size;
  /** The dispatch's shape. `hidden` may differ; `format` and `scale_words` are ignored. */
  expertd_shape shape;
  expertd_launch launch;
  /** As in the dispatch. */
  int32_t tokens;
  /** Token and expanded layouts: rows in `x`, at least up to the last expert's last row, and no
   * more than the dispatch's `capacity`. */
  int32_t capacity;

  const void* handle;
  /** [rows][hidden] BF16: the experts' outputs. Unused rows are never read. */
  const void* x;
  /** Optional: [tokens][topk]. */
  const float* weights;
  /** Optional: [tokens][hidden] BF16 each. */
  const void* biases[2];
  /** Optional, token layout, on all ranks or none: [rows][topk]. Each token's are added up over the
   * ranks that received it, into `out_weights`, which is [tokens][topk]. Expanded layout: [rows];
   * each id gets that of its row, and -1 gets 0. */
  const float* x_weights;
  float* out_weights;
  /** [tokens][hidden] BF16. */
  void* out;
  /** Optional: [ranks], 1 for each rank whose parts the sums go without, and 0 for the others. */
  int32_t* missing;
  /** All ranks give the same. */
  expertd_sum sum;
  /** 0. */
  int32_t reserved;
  /** Optional, expert layout: [tokens][topk], the experts that `weights` belong to. A token may
   * name those that it was dispatched to, in any order and any number of times, and a negative id
   * names none. The row of an expert that is not named is left out, whatever it holds. The order of
   * the sum stays that of the dispatch. Any other id fails the combine on this rank alone. */
  const void* ids;
  expertd_id_type id_type;
  /** Token layout, nonzero: each of `out_weights` is not a sum, but comes from the rank that holds
   * its id, and is 0 for -1. All ranks give the same. */
  int32_t whole_weights;
  /** Optional, expert layout: [local experts][ceil(ranks * max_tokens / signal_rows)]. With these a
   * kernel on another stream, or on the CPU another thread, may still be writing `x`. It raises a
   * word with release order once that word's rows are complete, and no row is read before its word
   * has reached `signal_value`. Only words with used rows are awaited, and none is written. If they
   * have not all come within the group's timeout, the combine fails and breaks the group.
   *
   * In a group with a stream order, such a call waits for the order's earlier operations, but not
   * for what has been queued behind those on their streams. Ranks need not agree on any of this. */
  const int32_t* signals;
  /** The consecutive rows of an expert that one word stands for; 0 means all. */
  int32_t signal_rows;
  /** Above 0. */
  int32_t signal_value;
  /** The most SMs that the call takes until all its signals have come, in either placement. It
   * must leave the writer some. 0 means the call's SMs, but at most a quarter of the device's. */
  int32_t signal_sms;
  /** 0. */
  int32_t reserved2;
} expertd_combine_args;

/** One message of a pipeline. Only its two ends take part, and it has no sequence number on the
 * lane. Messages from one rank to another arrive in order; each end issues them from one lane at a
 * time. */
typedef struct expertd_pipe_args {
  size_t size;
  /** `phase` is EXPERTD_PHASE_BOTH. */
  expertd_launch launch;
  /** The other end: any rank but this one. */
  int32_t peer;
  /** Aligned to 16 bytes. A send only reads it, and it is free once the send has run. */
  void* buffer;
  /** A multiple of 4, up to the group's `pipe_bytes`. Both ends give the same. */
  int64_t bytes;
} expertd_pipe_args;

/** Where a rank's own tokens go. Ids outside 0 to experts - 1 count as none. Every element of each
 * output is written, so none needs clearing. */
typedef struct expertd_tally_args {
  size_t size;
  /** A cudaStream_t. The CPU backend ignores it. */
  void* stream;
  /** May be 0. */
  int32_t tokens;
  /** As in expertd_shape. The experts are spread over the group's ranks. */
  int32_t topk;
  int32_t experts;
  expertd_id_type id_type;
  /** [tokens][topk] */
  const void* ids;
  /** Optional: [ranks], the tokens that name any of the rank's experts. */
  int32_t* rank_counts;
  /** Optional: [experts], how often the expert is in `ids`. */
  int32_t* expert_counts;
  /** Optional: [tokens][ranks], 1 where the token names any of the rank's experts and 0 elsewhere.
   */
  uint8_t* token_in_rank;
  /** Optional: [tokens][topk]. With it the three arrays above are only compared with what `ids`
   * give. It gets `ids`, but with EXPERTD_MISCOUNTED_ID in place of at least one if any element
   * differs. So a dispatch of these ids fails on all ranks in that case, and the host need not
   * look. */
  void* checked_ids;
} expertd_tally_args;

#define EXPERTD_MISCOUNTED_ID (-(1 << 28))
#define EXPERTD_MAX_EXPERTS 4096

/** What one rank's outputs of a dispatch are like. */
typedef struct expertd_sizes {
  size_t size;
  int32_t first_expert;
  int32_t local_experts;
  /** The rows of `out`, or in the expert layout those of each local expert. */
  int32_t rows;
  int32_t row_bytes;
  /** `out_scales` as an array of 4-byte words, which has no dimensions if there are no scales. */
  int32_t scale_dims;
  int64_t scale_shape[5];
  int64_t scale_strides[5];
  /** As expertd_handle_bytes(). The next three are offsets of tables that the caller may read. */
  uint64_t handle_bytes;
  /** int32 [ranks + 1]: where each source's tokens begin among those that have come. All before
   * this table is the handle's header. A handle whose first word is cleared fails on all ranks. */
  uint64_t handle_starts;
  /** int32 [tokens][topk][2]: each id, and its token's number among those sent to the id's rank. */
  uint64_t handle_sent;
  /** An entry for each token that has come. In the token layout it is an int32, the token's index
   * at its source. Otherwise it is int32 [topk][2]: that index, and the id's row or -1. */
  uint64_t handle_received;
  uint64_t handle_entry_bytes;
} expertd_sizes;

/** What an exact dispatch will deliver. A failed count gives zeros. */
typedef struct expertd_counts {
  /** 0 if the counts have not come yet, and then the other fields are not set. */
  int32_t landed;
  /** The tokens from all sources. The expert layout gives 0. */
  int32_t tokens;
  /** The `capacity` that fits exactly. */
  int64_t rows;
} expertd_counts;

/** The calling thread's last failure. The strings last until its next failing call. */
typedef struct expertd_error {
  expertd_code code;
  const char* message;
  /** For the failure of an accepted operation: its name, lane and sequence number, and the rank at
   * fault. Otherwise "", -1, -1 and -1. */
  const char* operation;
  int32_t lane;
  int32_t rank;
  int64_t sequence;
  /** If the operation failed because ranks disagree: on what, as the message names it, and two
   * ranks with their values, this one first. Otherwise "" and zeros. */
  const char* field;
  int32_t ranks[2];
  int64_t values[2];
} expertd_error;

typedef struct expertd_group expertd_group;
/** Makes work run on a GPU in the order of the calls, whichever streams it is queued on. */
typedef struct expertd_order expertd_order;
typedef void (*expertd_watch_function)(expertd_group* group);

EXPERTD_API const char* expertd_version(void);
EXPERTD_API const expertd_error* expertd_last_error(void);

/** Waits for the daemon, then for all ranks. If they disagree on an option, all get that error. The
 * membership ends with expertd_leave() or with the process. A graph may be in capture meanwhile. */
EXPERTD_API expertd_code expertd_join(const expertd_join_options* options, expertd_group** group);
/** Frees the group and its window, whatever it returns. Call expertd_quiet() first: operations that
 * still wait for a peer are cancelled. Any call may race with it or follow it, and then fails. */
EXPERTD_API expertd_code expertd_leave(expertd_group* group);
/** Ends the membership at once: peers are told, and this rank's waits end, in all threads. The
 * window stays mapped until expertd_leave(), and so long no replacement can take the rank. */
EXPERTD_API expertd_code expertd_cancel(expertd_group* group);
EXPERTD_API expertd_code expertd_get_info(const expertd_group* group, expertd_group_info* info);

/** The `slot_bytes` with which `shape.max_tokens` tokens go in one round, both ways, and so can go
 * in split calls. */
EXPERTD_API expertd_code expertd_slot_bytes(const expertd_shape* shape, int32_t ranks,
                                            uint64_t* bytes);
EXPERTD_API expertd_code expertd_handle_bytes(const expertd_shape* shape, int32_t ranks,
                                              int32_t tokens, int32_t capacity, uint64_t* bytes);
/** The `staging_bytes` with which both lanes can stage every buffer of a dispatch or a combine of
 * up to `tokens` tokens and, but for the expert layout, up to `capacity` rows. */
EXPERTD_API expertd_code expertd_staging_bytes(const expertd_shape* shape, int32_t ranks,
                                               int32_t tokens, int32_t capacity, uint64_t* bytes);

/** Allocates in the window's heap, aligned to 256 bytes; sizes are rounded up to that. Peers read
 * token-layout rows that lie there in place, which saves a copy. */
EXPERTD_API expertd_code expertd_alloc(expertd_group* group, uint64_t bytes, void** buffer);
EXPERTD_API expertd_code expertd_free(expertd_group* group, void* buffer);

/** Shows cudaMalloc memory to this rank's engine, by CUDA IPC handle. */
EXPERTD_API expertd_code expertd_register(expertd_group* group, void* buffer, uint64_t bytes);
/** Shows the first `bytes` of an allocation to this rank's engine. `fd` is its exported VMM handle,
 * or on the CPU backend its memfd, and `buffer` is where the caller has mapped it. With VMM,
 * `bytes` is the allocation's whole size. The caller keeps `fd`. */
EXPERTD_API expertd_code expertd_register_fd(expertd_group* group, void* buffer, uint64_t bytes,
                                             int fd);
EXPERTD_API expertd_code expertd_unregister(expertd_group* group, void* buffer);

/** Counts this rank's ids, in one kernel. It is no operation: it involves no peer, lane or engine,
 * and its buffers may lie anywhere. CUDA graphs can capture it. */
EXPERTD_API expertd_code expertd_tally(expertd_group* group, const expertd_tally_args* args);

EXPERTD_API expertd_code expertd_dispatch(expertd_group* group, const expertd_dispatch_args* args);
/** Delivers only the counts that the same dispatch would. It reads `ids` and no other input. */
EXPERTD_API expertd_code expertd_count(expertd_group* group, const expertd_dispatch_args* args);
EXPERTD_API expertd_code expertd_combine(expertd_group* group, const expertd_combine_args* args);
/** Ends once every rank has reached the same barrier on the lane. */
EXPERTD_API expertd_code expertd_barrier(expertd_group* group, const expertd_launch* launch);
/** An empty command, for this rank alone: it costs what the way to the kernel and back costs. */
EXPERTD_API expertd_code expertd_ping(expertd_group* group, const expertd_launch* launch);

/** Waits only if `pipe_depth` earlier messages to the peer have not been received. */
EXPERTD_API expertd_code expertd_send(expertd_group* group, const expertd_pipe_args* args);
EXPERTD_API expertd_code expertd_receive(expertd_group* group, const expertd_pipe_args* args);

/** Waits for all that was queued on `stream`, then does what expertd_check() does. */
EXPERTD_API expertd_code expertd_quiet(expertd_group* group, void* stream);
/** Returns the first failure since the last report, and forgets those behind it. It does not wait.
 * After a timeout or the loss of a rank, every later operation of the group fails at once. */
EXPERTD_API expertd_code expertd_check(expertd_group* group);
/** The same two for the operations of one lane. The failures of the other lane stay. */
EXPERTD_API expertd_code expertd_quiet_lane(expertd_group* group, int32_t lane, void* stream);
EXPERTD_API expertd_code expertd_check_lane(expertd_group* group, int32_t lane);

/** Starts the group afresh, at the same addresses, so captured graphs stay valid.
 * Every living rank calls it, with all its operations ended, and it waits for them as for any peer.
 * From its call on, the others go without the caller. Replacements that wait in expertd_join() and
 * masked ranks that call it take part. It waits up to `wait_ms` for masked ranks whose workers
 * live. Under EXPERTD_POLICY_FAIL it needs every rank. After an error, only another reset is
 * accepted. */
EXPERTD_API expertd_code expertd_reset(expertd_group* group, int64_t wait_ms);
/** A reset of a group with EXPERTD_POLICY_MASK in which, of the ranks that it goes without, only
 * the `count` in `ranks` are waited for and may take part. The lists of all callers count together.
 */
EXPERTD_API expertd_code expertd_admit(expertd_group* group, const int32_t* ranks, int32_t count,
                                       int64_t wait_ms);
/** Makes a group with EXPERTD_POLICY_MASK go on without `rank`, until that takes part in a reset.
 * One caller is enough. */
EXPERTD_API expertd_code expertd_mask(expertd_group* group, int32_t rank);
/** How many ranks wait for a reset, in expertd_reset() or as replacements in expertd_join(). It
 * costs one load from host memory. */
EXPERTD_API expertd_code expertd_waiting(expertd_group* group, int32_t* ranks);

/** Reads `shape`, `tokens`, `capacity` and `scale_layout` of `args`. */
EXPERTD_API expertd_code expertd_get_sizes(const expertd_dispatch_args* args, int32_t rank,
                                           int32_t ranks, expertd_sizes* sizes);
/** The `slot_bytes` with which `shape.max_tokens` tokens go in one round in the token and expanded
 * layouts, and by the low-latency protocol if any slot allows that. */
EXPERTD_API expertd_code expertd_packed_slot_bytes(const expertd_shape* shape, int32_t ranks,
                                                   expertd_sum sum, uint64_t* bytes);
/** The size of each rank's window after a join with these options, in a group of `nodes` nodes. */
EXPERTD_API expertd_code expertd_window_bytes(const expertd_join_options* options, int32_t nodes,
                                              uint64_t* bytes);

/** An exact dispatch is a count and a dispatch, between which the caller allocates outputs that
 * fit. This queues the count, which a graph cannot capture, and ignores the outputs in `args`.
 * Given a `handle` of any capacity, it also sends a large token-layout batch while the host reads
 * the counts. That handle must last until the dispatch has run. */
EXPERTD_API expertd_code expertd_begin_exact(expertd_group* group,
                                             const expertd_dispatch_args* args);
/** Spins for up to `wait_us` until the counts have landed. `expert_counts` is optional: [local
 * experts] in host memory, as in expertd_dispatch_args. */
EXPERTD_API expertd_code expertd_await_counts(expertd_group* group, int32_t lane, int64_t wait_us,
                                              expertd_counts* counts, int32_t* expert_counts);
/** Queues the dispatch where the count ran. `args` has the same inputs, and now the outputs and a
 * handle with room for them. Then call expertd_check_lane(), which reports a failed count.
 *
 * If `args` is refused, or is NULL because the caller has failed to allocate, this keeps the lane
 * in step with its peers', whose dispatch may fail. After that or a failed count,
 * expertd_quiet_lane() takes the failures that follow from it. */
EXPERTD_API expertd_code expertd_end_exact(expertd_group* group, int32_t lane,
                                           const expertd_dispatch_args* args);

/** `device` is as in the join's options. */
EXPERTD_API expertd_code expertd_create_order(const char* device, expertd_order** order);
/** Groups that use the order keep it. */
EXPERTD_API void expertd_destroy_order(expertd_order* order);
/** Makes `stream` wait for all that is queued on the stream of the order's last call, which must
 * still exist. That costs nothing if they are the same. No wait crosses the edge of a capture. */
EXPERTD_API expertd_code expertd_follow(expertd_order* order, void* stream);
/** The same, and `stream` also waits for `origin`. */
EXPERTD_API expertd_code expertd_fork(expertd_order* order, void* stream, void* origin);
/** From now on each of the group's commands follows `order` first, or with NULL an order of its
 * lane's own. An operation between the halves of its lane's split call is then refused. Call this
 * before other threads use the group. */
EXPERTD_API expertd_code expertd_order_lanes(expertd_group* group, expertd_order* order);
/** Lane 1 if lane 0 awaits the receive half of a split call, and otherwise lane 0. It depends on no
 * count of calls, so a graph and eager peers agree on it. */
EXPERTD_API expertd_code expertd_free_lane(expertd_group* group, int32_t* lane);
/** Waits for all work on the rank's GPU, and reports no failure of an operation. */
EXPERTD_API expertd_code expertd_await_device(expertd_group* group);

/** A replayed graph has no call to fail. So if nobody has asked for the failure of an operation
 * after 0.5 to 1 s, a thread of the library takes it and calls `function`, which finds it in
 * expertd_last_error() and may call anything. NULL and expertd_cancel() turn that off, though a
 * call that has been decided on may still come. */
EXPERTD_API expertd_code expertd_watch(expertd_group* group, expertd_watch_function function);

#ifdef __cplusplus
}
#endif

#endif /* EXPERTD_EXPERTD_H_ */
