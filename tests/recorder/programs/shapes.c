// With -DLIBRARY, three functions with the signatures of PyTorch's makers of tensors. Each checks
// that its arguments have arrived, and is refused. Without it, a program that calls each twice.

#include "driver.h"

typedef struct { const long *data; size_t length; } Sizes;
typedef struct { char value, is_set; } Format;
// Too large for registers, so it is returned as a C++ class is.
typedef struct { long words[4]; } Tensor;
enum { ALLOCATOR = 11, KEYS = 12, FLOAT16 = 5, BFLOAT16 = 15 };

Tensor empty(Sizes, size_t allocator, size_t keys, char type, Format) __asm__(
    "_ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetE"
    "NS1_10ScalarTypeESt8optionalINS1_12MemoryFormatEE");
Tensor empty_strided(Sizes, Sizes strides, size_t allocator, size_t keys, char type) __asm__(
    "_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorE"
    "NS1_14DispatchKeySetENS1_10ScalarTypeE");
const Tensor *resize(const Tensor *, Sizes, Format) __asm__(
    "_ZN2at6native12resize_cuda_ERKNS_6TensorEN3c108ArrayRefIlEESt8optionalINS4_12MemoryFormatEE");
__attribute__((weak)) void report_refusal(size_t, size_t, size_t, size_t device) __asm__(
    "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE");

#define REFUSE() report_refusal(MiB, 0, 0, 1)

#ifdef LIBRARY

Tensor empty(Sizes sizes, size_t allocator, size_t keys, char type, Format format) {
    CHECK(allocator != ALLOCATOR || keys != KEYS || type != FLOAT16 || format.value != 2);
    REFUSE();
    return (Tensor){{sizes.data[0], sizes.length}};
}

Tensor empty_strided(Sizes sizes, Sizes strides, size_t allocator, size_t keys, char type) {
    CHECK(allocator != ALLOCATOR || keys != KEYS || type != BFLOAT16 || strides.length != 2);
    REFUSE();
    return (Tensor){{sizes.data[0], strides.data[0]}};
}

const Tensor *resize(const Tensor *self, Sizes sizes, Format format) {
    CHECK(sizes.length != 1 || format.value != 2);
    REFUSE();
    return self;
}

#else

int main(void) {
    use_device(0);
    for (long first = 1; first <= 2; first++) {
        long sizes[] = {first, 20, 30}, strides[] = {20, 1};
        Tensor made = empty((Sizes){sizes, 3}, ALLOCATOR, KEYS, FLOAT16, (Format){2, 1});
        CHECK(made.words[0] != first || made.words[1] != 3);
        made = empty_strided((Sizes){sizes, 2}, (Sizes){strides, 2}, ALLOCATOR, KEYS, BFLOAT16);
        CHECK(made.words[0] != first || made.words[1] != 20);
        CHECK(resize(&made, (Sizes){sizes, 1}, (Format){2, 1}) != &made);
        REFUSE();
    }
}

#endif
