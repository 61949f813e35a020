/* SIMULATED faults that no sensor shows, for LD_PRELOAD under a PyTorch that runs on the CPU.
 *
 * Each is turned on by a word in the file that $RESURGE_SIMULATED_GPUS names, which is read once.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

typedef void Product(void *, void *, void *, void *, void *, void *, void *, void *, void *,
                     void *, void *, float *, void *);

static char gpus[1 << 14];

__attribute__((constructor)) static void read_gpus(void) {
    const char *path = getenv("RESURGE_SIMULATED_GPUS");
    FILE *file = path ? fopen(path, "r") : NULL;
    if (!file) return;
    gpus[fread(gpus, 1, sizeof gpus - 1, file)] = 0;
    fclose(file);
}

/* With wrong_products, one number of one product in ten is off by one. */
void sgemm_(void *ta, void *tb, void *m, void *n, void *k, void *alpha, void *a, void *lda,
            void *b, void *ldb, void *beta, float *c, void *ldc) {
    static int calls;
    Product *real = dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), "sgemm_");
    real(ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    if (strstr(gpus, " wrong_products=1") && ++calls % 10 == 0)
        c[0] += 1;
    if (strstr(gpus, " slow_products=1"))
        usleep(5000);
}

/* gloo sends with this. */
ssize_t writev(int descriptor, const struct iovec *parts, int count) {
    ssize_t (*real)(int, const struct iovec *, int) = dlsym(RTLD_NEXT, "writev");
    if (count && parts[count - 1].iov_len > 4096 && strstr(gpus, " slow_network=1"))
        usleep(30000);
    return real(descriptor, parts, count);
}
