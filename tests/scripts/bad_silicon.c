/* SIMULATED faults that no sensor shows, for LD_PRELOAD. Each is turned on by a variable. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

typedef void Product(void *, void *, void *, void *, void *, void *, void *, void *, void *,
                     void *, void *, float *, void *);

/* One number of one product in ten is off by one. */
void sgemm_(void *ta, void *tb, void *m, void *n, void *k, void *alpha, void *a, void *lda,
            void *b, void *ldb, void *beta, float *c, void *ldc) {
    static int calls;
    Product *real = dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), "sgemm_");
    real(ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    if (getenv("WRONG_PRODUCTS") && ++calls % 10 == 0)
        c[1234] += 1;
}

/* gloo sends with this. */
ssize_t writev(int descriptor, const struct iovec *parts, int count) {
    ssize_t (*real)(int, const struct iovec *, int) = dlsym(RTLD_NEXT, "writev");
    if (getenv("SLOW_NETWORK") && count && parts[count - 1].iov_len > 4096)
        usleep(30000);
    return real(descriptor, parts, count);
}
