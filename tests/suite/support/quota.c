/* Preloaded into a node, so that the directory QUOTA_DIR is a disk of QUOTA_BYTES. A real one needs root. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static off_t used(void) {
    DIR *directory = opendir(getenv("QUOTA_DIR"));
    struct dirent *entry;
    struct stat file;
    off_t sum = 0;
    while (directory && (entry = readdir(directory)))
        if (fstatat(dirfd(directory), entry->d_name, &file, 0) == 0 && S_ISREG(file.st_mode))
            sum += file.st_size;
    if (directory)
        closedir(directory);
    return sum;
}

/* A node uses this call for its data files alone, and only to append. */
ssize_t pwrite64(int fd, const void *bytes, size_t len, off64_t offset) {
    off_t room = atoll(getenv("QUOTA_BYTES")) - used();
    if (room <= 0) {
        errno = ENOSPC;
        return -1;
    }
    return syscall(SYS_pwrite64, fd, bytes, (off_t)len < room ? (off_t)len : room, offset);
}
