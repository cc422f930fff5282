// A FUSE filesystem of one file, "disk", that forwards to an image file at a limited speed.
// The speed in MB/s is re-read from a file ten times a second; 0 makes every access fail with EIO.
// Built and used by disk.py.   Usage: slow_disk IMAGE SPEED_FILE MOUNTPOINT
#define FUSE_USE_VERSION 31
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static int image;
static char *speed_path;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

// Waits as long as the disk would take for `bytes`. Returns 0 if the disk has failed.
static int transfer(size_t bytes) {
    static double speed, checked_at, busy_until;
    double t = now();
    if (t - checked_at > 0.1) {
        FILE *f = fopen(speed_path, "r");
        double value;
        if (f && fscanf(f, "%lf", &value) == 1) speed = value;
        if (f) fclose(f);
        checked_at = t;
    }
    if (speed <= 0) return 0;
    // Up to 20 ms of credit absorbs scheduling delays.
    if (busy_until < t - 0.02) busy_until = t - 0.02;
    busy_until += bytes / (speed * 1e6);
    if (busy_until > t) usleep((busy_until - t) * 1e6);
    return 1;
}

static int on_getattr(const char *path, struct stat *st, struct fuse_file_info *fi) {
    if (!strcmp(path, "/disk")) return fstat(image, st) ? -errno : 0;
    if (strcmp(path, "/")) return -ENOENT;
    *st = (struct stat){.st_mode = S_IFDIR | 0700, .st_nlink = 2};
    return 0;
}

static int on_open(const char *path, struct fuse_file_info *fi) {
    fi->direct_io = 1;
    return 0;
}

static int on_read(const char *path, char *buf, size_t n, off_t at, struct fuse_file_info *fi) {
    if (!transfer(n)) return -EIO;
    ssize_t done = pread(image, buf, n, at);
    return done < 0 ? -errno : done;
}

static int on_write(const char *path, const char *buf, size_t n, off_t at, struct fuse_file_info *fi) {
    if (!transfer(n)) return -EIO;
    ssize_t done = pwrite(image, buf, n, at);
    return done < 0 ? -errno : done;
}

int main(int argc, char **argv) {
    if (argc != 4 || (image = open(argv[1], O_RDWR)) < 0 || !(speed_path = realpath(argv[2], NULL))) {
        fputs("usage: slow_disk IMAGE SPEED_FILE MOUNTPOINT\n", stderr);
        return 2;
    }
    struct fuse_operations ops = {.getattr = on_getattr, .open = on_open, .read = on_read, .write = on_write};
    char *args[] = {argv[0], "-s", argv[3], NULL};
    return fuse_main(3, args, &ops, NULL);
}
