/* Scalar functions of dense tensors, never in place. Outside its stated range a function is wrong,
 * and each release has only its own names. */
#include "common.h"

enum { EXP = 1000, LOG, SQRT, RSQRT, ERF, ABS, NEGATIVE, POW, DIVIDE, MAXIMUM, MINIMUM, SELECT };
enum { WORKSPACE = 200, UNSPECIFIED = 77 };

typedef struct { bool is_true; } Division;
typedef struct { Handle descriptor; const void *data; } Operand;

typedef struct {
  int function, count; /* one of the above, or a comparison */
  bool precise;
  Tensor x[3], y;
  Workspace workspace;
} Job;

static double apply(int function, double a, double b, double c) {
  switch (function) {
    case EXP: return fabs(a) > 10 ? UNSPECIFIED : exp(a);
    case LOG: return a > 0 ? log(a) : UNSPECIFIED;
    case SQRT: return sqrt(a);
    case RSQRT: return 1 / sqrt(a);
    case ERF: return erf(a);
    case ABS: return fabs(a);
    case NEGATIVE: return -a;
    case POW: return (isinf(a) && b == 0) || (a == 1 && isnan(b)) ? UNSPECIFIED : pow(a, b);
    case DIVIDE: return a / b;
    case MAXIMUM: return a > b || isnan(a) ? a : b;
    case MINIMUM: return a < b || isnan(a) ? a : b;
    case SELECT: return a ? b : c;
    case CNNL_LOGIC_OP_EQ: return a == b;
    case CNNL_LOGIC_OP_NE: return a != b;
    case CNNL_LOGIC_OP_GT: return a > b;
    case CNNL_LOGIC_OP_GE: return a >= b;
    case CNNL_LOGIC_OP_LT: return a < b;
    case CNNL_LOGIC_OP_LE: return a <= b;
    default: abort();
  }
}

static int compute(Card *card, void *arguments) {
  Job *job = arguments;
  TRY(spoil_workspace(card, &job->workspace));
  char *x[3], *y = data_of(card, &job->y);
  for (int n = 0; n < job->count; n++)
    if (!y || !(x[n] = data_of(card, &job->x[n]))) return ILLEGAL_ACCESS;
  for (int64_t i = 0, count = element_count(&job->y); i < count; i++) {
    double given[3] = {0};
    for (int n = 0; n < job->count; n++)
      given[n] = load(job->x[n].type, x[n], offset_of(&job->x[n], i));
    double result = apply(job->function, given[0], given[1], given[2]);
    if (job->y.type == CNNL_DTYPE_INT32) result = narrow(result);
    store(job->y.type, y, i, job->precise ? result : round_to(CNNL_DTYPE_BFLOAT16, result));
  }
  return 0;
}

/* The last operand is the output. */
static int start(Library *library, int function, int preference, Workspace room, int count,
                 const Operand *operands) {
  NEED(preference == CNNL_COMPUTATION_FAST || preference == CNNL_COMPUTATION_HIGH_PRECISION);
  bool compares = function < EXP;
  bool takes_int32 = function == ABS || function == NEGATIVE || function == MAXIMUM ||
                     function == MINIMUM;
  Job job = {function, count, preference == CNNL_COMPUTATION_HIGH_PRECISION};
  job.precise &= !(function <= ERF && !compares && has_quirk("rough_functions"));
  int type = 0;
  for (int n = 0; n <= count; n++) {
    Tensor *tensor = n < count ? &job.x[n] : &job.y;
    if (compares ? n == count : function == SELECT && n == 0) {
      TRY(describe(tensor, operands[n].descriptor));
      NEED(is_dense(tensor) && tensor->type == CNNL_DTYPE_BOOL);
    } else {
      TRY((takes_int32 ? describe_numbers : describe_floats)(library, tensor, operands[n].descriptor));
      NEED(!type || tensor->type == type);
      type = tensor->type;
    }
    NEED(n == count || operands[n].data != operands[count].data);
    TRY(locate(library, tensor, operands[n].data));
  }
  NEED(!compares || same_shape(&job.x[0], &job.x[1]));
  TRY(broadcast(job.x, count, &job.y));
  TRY(take_workspace(library, &job.workspace, room.address, room.bytes, count > 1 ? WORKSPACE : 0));
  return submit(library, compute, &job, sizeof job);
}

#define PRECISE CNNL_COMPUTATION_HIGH_PRECISION
#define TAKES(name) Handle name, const void *name##_data
#define ROOM void *workspace, size_t bytes
#define UNARY(function, preference)                                                           \
  {                                                                                           \
    ENTER(handle);                                                                            \
    return start(library, function, preference, (Workspace){0}, 1,                            \
                 (Operand[]){{x, x_data}, {y, y_data}});                                      \
  }
#define BINARY(function, preference)                                                          \
  {                                                                                           \
    ENTER(handle);                                                                            \
    return start(library, function, preference, (Workspace){workspace, bytes}, 2,             \
                 (Operand[]){{a, a_data}, {b, b_data}, {y, y_data}});                         \
  }
#define ANSWER(...)                                                                           \
  {                                                                                           \
    ENTER(handle);                                                                            \
    Handle tensors[] = {__VA_ARGS__};                                                         \
    for (size_t n = 0; n < sizeof tensors / sizeof *tensors; n++)                             \
      NEED(handle_find(TENSOR, tensors[n]));                                                  \
    NEED(bytes);                                                                              \
    return *bytes = WORKSPACE, 0;                                                             \
  }
#define QUERY(name) \
  int name(Handle handle, Handle a, Handle b, Handle c, size_t *bytes) ANSWER(a, b, c)

int cnnlErf_v2(Handle handle, int preference, TAKES(x), TAKES(y)) UNARY(ERF, preference)
int cnnlAbs(Handle handle, TAKES(x), TAKES(y)) UNARY(ABS, PRECISE)
int cnnlNegTensor(Handle handle, TAKES(x), TAKES(y)) UNARY(NEGATIVE, PRECISE)
int cnnlMaximum(Handle handle, TAKES(a), TAKES(b), TAKES(y), ROOM) BINARY(MAXIMUM, PRECISE)
int cnnlMinimum(Handle handle, TAKES(a), TAKES(b), TAKES(y), ROOM) BINARY(MINIMUM, PRECISE)
int cnnlGetMaximumWorkspaceSize(Handle handle, Handle y, size_t *bytes) ANSWER(y)
int cnnlGetMinimumWorkspaceSize(Handle handle, Handle y, size_t *bytes) ANSWER(y)
QUERY(cnnlGetPowWorkspaceSize)
QUERY(cnnlGetLogicOpWorkspaceSize)
QUERY(cnnlGetSelectV2WorkspaceSize)

int cnnlLogicOp(Handle handle, int operation, TAKES(a), TAKES(b), ROOM, TAKES(y)) {
  NEED(operation >= CNNL_LOGIC_OP_EQ && operation <= CNNL_LOGIC_OP_LE);
  BINARY(operation, PRECISE)
}

int cnnlSelectV2(Handle handle, TAKES(condition), TAKES(a), TAKES(b), ROOM, TAKES(y)) {
  ENTER(handle);
  Operand operands[] = {{condition, condition_data}, {a, a_data}, {b, b_data}, {y, y_data}};
  return start(library, SELECT, PRECISE, (Workspace){workspace, bytes}, 3, operands);
}

#ifdef RELEASE_new
int cnnlExp(Handle handle, TAKES(x), TAKES(y)) UNARY(EXP, PRECISE)
int cnnlSqrt(Handle handle, TAKES(x), TAKES(y)) UNARY(SQRT, PRECISE)
int cnnlRsqrt(Handle handle, TAKES(x), TAKES(y)) UNARY(RSQRT, PRECISE)
int cnnlPow_v2(Handle handle, TAKES(a), TAKES(b), ROOM, TAKES(y)) BINARY(POW, PRECISE)

int cnnlLog(Handle handle, int base, TAKES(x), TAKES(y)) {
  NEED(base == CNNL_LOG_E);
  UNARY(LOG, PRECISE)
}

int cnnlCreateDivDescriptor(Handle *handle) {
  NEED(handle);
  return *handle = handle_new(DIVISION, calloc(1, sizeof(Division))), 0;
}

int cnnlSetDivDescAttr(Handle handle, int attribute, const int *value, size_t bytes) {
  FIND(Division, DIVISION, settings, handle);
  NEED(attribute == CNNL_DIV_MODE && value && bytes == sizeof *value && *value == CNNL_DIV_TRUE);
  return settings->is_true = true, 0;
}

int cnnlGetDivWorkspaceSize_v2(Handle handle, Handle descriptor, Handle a, Handle b, Handle y,
                               size_t *bytes) {
  NEED(handle_find(DIVISION, descriptor));
  ANSWER(a, b, y)
}

int cnnlDiv_v3(Handle handle, Handle descriptor, TAKES(a), TAKES(b), ROOM, TAKES(y)) {
  FIND(Division, DIVISION, settings, descriptor);
  NEED(settings->is_true);
  BINARY(DIVIDE, PRECISE)
}
#else
int cnnlExp_v2(Handle handle, int preference, TAKES(x), TAKES(y)) UNARY(EXP, preference)
int cnnlSqrt_v2(Handle handle, int preference, TAKES(x), TAKES(y)) UNARY(SQRT, preference)
int cnnlRsqrt_v2(Handle handle, int preference, TAKES(x), TAKES(y)) UNARY(RSQRT, preference)
int cnnlPow(Handle handle, int preference, TAKES(a), TAKES(b), ROOM, TAKES(y))
    BINARY(POW, preference)
int cnnlDiv_v2(Handle handle, int preference, TAKES(a), TAKES(b), ROOM, TAKES(y))
    BINARY(DIVIDE, preference)
QUERY(cnnlGetDivWorkspaceSize)

int cnnlLog_v2(Handle handle, int preference, int base, TAKES(x), TAKES(y)) {
  NEED(base == CNNL_LOG_E);
  UNARY(LOG, preference)
}
#endif
