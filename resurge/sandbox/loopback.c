/* Preloaded into the sandbox's Slurm daemons, so that they listen on 127.0.0.1 alone.
 * Slurm's own NoInAddrAny picks the address of the host's name, which may be any address. */
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, const struct sockaddr *address, socklen_t length) {
    struct sockaddr_in loopback;
    if (address->sa_family == AF_INET) {
        loopback = *(const struct sockaddr_in *)address;
        loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        address = (const struct sockaddr *)&loopback;
    }
    return syscall(SYS_bind, socket, address, length);
}
