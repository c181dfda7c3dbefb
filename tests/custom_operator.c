/* A library of ONNX Runtime custom operators with one operator, test.custom.Scale: y = FACTOR * x.
   The wheel has no header, so this declares what it needs of the stable C ABI. */
#include <stddef.h>
#include <stdint.h>

/* Indices in the function table OrtApi. */
enum {
    CREATE_DOMAIN = 26,
    ADD_TO_DOMAIN = 27,
    ADD_DOMAIN = 28,
    GET_DATA = 51,
    GET_RANK = 61,
    GET_DIMENSIONS = 62,
    GET_ELEMENT_COUNT = 64,
    GET_SHAPE = 65,
    GET_INPUT = 90,
    GET_OUTPUT = 91,
    RELEASE_SHAPE = 99,
};
enum { FLOAT32 = 1, MAX_RANK = 8 };

static void **api;
#define CALL(index, parameter_types, ...) ((void *(*)parameter_types)api[index])(__VA_ARGS__)

static void *create_kernel(void *self, void *api, void *info) { return self; }
static const char *get_name(void *self) { return "Scale"; }
static const char *get_provider(void *self) { return NULL; /* The CPU provider. */ }
static int get_type(void *self, size_t index) { return FLOAT32; }
static size_t get_count(void *self) { return 1; }
static int get_characteristic(void *self, size_t index) { return 0; /* Required. */ }
static void destroy_kernel(void *kernel) {}

static void compute_output(void *kernel, void *context) {
    void *input, *output, *shape;
    size_t rank, element_count;
    int64_t dimensions[MAX_RANK];
    float *x, *y;
    CALL(GET_INPUT, (void *, size_t, void *), context, 0, &input);
    CALL(GET_SHAPE, (void *, void *), input, &shape);
    CALL(GET_RANK, (void *, void *), shape, &rank);
    CALL(GET_DIMENSIONS, (void *, void *, size_t), shape, dimensions, rank);
    CALL(GET_ELEMENT_COUNT, (void *, void *), shape, &element_count);
    CALL(RELEASE_SHAPE, (void *), shape);
    CALL(GET_OUTPUT, (void *, size_t, void *, size_t, void *), context, 0, dimensions, rank, &output);
    CALL(GET_DATA, (void *, void *), input, &x);
    CALL(GET_DATA, (void *, void *), output, &y);
    for (size_t index = 0; index < element_count; index++) y[index] = FACTOR * x[index];
}

/* OrtCustomOp. The entries of later versions stay null. */
static struct {
    uint32_t version;
    void *functions[32];
} scale_operator = {
    8,
    {create_kernel, get_name, get_provider, get_type, get_count, get_type, get_count,
     compute_output, destroy_kernel, get_characteristic, get_characteristic},
};

void *RegisterCustomOps(void *session_options, void **(**api_base)(uint32_t)) {
    void *domain;
    api = api_base[0](1);
    CALL(CREATE_DOMAIN, (const char *, void *), "test.custom", &domain);
    CALL(ADD_TO_DOMAIN, (void *, void *), domain, &scale_operator);
    return CALL(ADD_DOMAIN, (void *, void *), session_options, domain);
}
