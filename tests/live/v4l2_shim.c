// A Video4Linux2 capture device on a regular file, loaded with LD_PRELOAD.
//
// Only ioctl() is replaced, so FFmpeg's V4L2 demuxer runs unchanged, with a real mmap and munmap.
// The test controls the device through files in $V4L2_SHIM_DIRECTORY:
//
//   device        the device node, which also backs the capture buffers
//   mode          "FOURCC WIDTH HEIGHT FPS": the current format, and the only size and rate
//   FOURCC-N      frame N in that pixel format; a format is supported if FOURCC-0 exists
//   unplugged     while it exists, every request fails with ENODEV
//   stalled       while it exists, no frame is captured
//   busy          while it exists, VIDIOC_S_FMT fails with EBUSY
//   log           written by the shim, one line per event
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/videodev2.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { BUFFER_COUNT = 32, BUFFER_BYTES = 1 << 18 };  // uvcvideo also grants 32 buffers

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct {
  uint32_t pixel_format, width, height, fps;
  bool is_streaming, is_queued[BUFFER_COUNT];
  unsigned frame_index;
  double next_frame_time_s;
} device;

static const char* get_path(const char* name) {
  static char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", getenv("V4L2_SHIM_DIRECTORY"), name);
  return path;
}

static const char* get_frame_path(uint32_t pixel_format, unsigned frame_index) {
  char name[32];
  snprintf(name, sizeof name, "%.4s-%u", (const char*)&pixel_format, frame_index);
  return get_path(name);
}

static bool has_file(const char* name) { return access(get_path(name), F_OK) == 0; }

static void write_log(const char* format, ...) {
  FILE* log = fopen(get_path("log"), "a");
  va_list arguments;
  va_start(arguments, format);
  vfprintf(log, format, arguments);
  va_end(arguments);
  fclose(log);
}

static bool is_device(int fd) {
  struct stat actual, expected;
  return fstat(fd, &actual) == 0 && stat(get_path("device"), &expected) == 0 &&
         actual.st_dev == expected.st_dev && actual.st_ino == expected.st_ino;
}

static void read_mode(void) {
  char fourcc[5];
  FILE* mode = fopen(get_path("mode"), "r");
  if (fscanf(mode, "%4s %u %u %u", fourcc, &device.width, &device.height, &device.fps) != 4) abort();
  fclose(mode);
  memcpy(&device.pixel_format, fourcc, 4);
}

static void get_format(struct v4l2_format* format) {
  format->fmt.pix = (struct v4l2_pix_format){.width = device.width,
                                             .height = device.height,
                                             .pixelformat = device.pixel_format,
                                             .field = V4L2_FIELD_NONE};
}

// As the V4L2 specification requires, an unsupported request is adjusted and not rejected.
static int set_format(struct v4l2_format* format) {
  if (has_file("busy")) return EBUSY;
  const struct v4l2_pix_format requested = format->fmt.pix;
  if (access(get_frame_path(requested.pixelformat, 0), F_OK) == 0) {
    device.pixel_format = requested.pixelformat;
    write_log("format %.4s %ux%u\n", (const char*)&requested.pixelformat, requested.width,
              requested.height);
  }
  get_format(format);
  return 0;
}

static int dequeue_buffer(int fd, struct v4l2_buffer* buffer) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  const double now_s = now.tv_sec + now.tv_nsec * 1e-9;
  unsigned index = 0;
  while (index < BUFFER_COUNT && !device.is_queued[index]) ++index;
  if (!device.is_streaming) return EINVAL;
  if (index == BUFFER_COUNT || now_s < device.next_frame_time_s || has_file("stalled")) return EAGAIN;

  if (access(get_frame_path(device.pixel_format, device.frame_index), F_OK)) device.frame_index = 0;
  static char data[BUFFER_BYTES];
  const int frame_fd = open(get_frame_path(device.pixel_format, device.frame_index++), O_RDONLY);
  const ssize_t byte_count = read(frame_fd, data, sizeof data);
  close(frame_fd);
  if (pwrite(fd, data, byte_count, (off_t)index * BUFFER_BYTES) != byte_count) abort();

  device.is_queued[index] = false;
  device.next_frame_time_s = now_s + 1.0 / device.fps;
  buffer->index = index;
  buffer->bytesused = byte_count;
  buffer->flags = V4L2_BUF_FLAG_MAPPED | V4L2_BUF_FLAG_TIMESTAMP_MONOTONIC;
  buffer->timestamp = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
  return 0;
}

// Return 0 or an errno value.
static int handle_request(int fd, uint32_t request, void* argument) {
  struct v4l2_buffer* buffer = argument;
  struct v4l2_streamparm* parameters = argument;
  if (request == VIDIOC_STREAMOFF) device.is_streaming = false;
  if (has_file("unplugged")) return ENODEV;
  switch (request) {
    case VIDIOC_QUERYCAP:
      if (!device.fps) read_mode();
      *(struct v4l2_capability*)argument =
          (struct v4l2_capability){.capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING};
      return 0;
    case VIDIOC_G_INPUT:
      *(int*)argument = 0;
      return 0;
    case VIDIOC_ENUMINPUT:
      return ((struct v4l2_input*)argument)->index ? EINVAL : 0;
    case VIDIOC_G_FMT:
      get_format(argument);
      return 0;
    case VIDIOC_S_FMT:
      return set_format(argument);
    case VIDIOC_S_PARM:
      write_log("rate %u/%u\n", parameters->parm.capture.timeperframe.denominator,
                parameters->parm.capture.timeperframe.numerator);
      // fall through
    case VIDIOC_G_PARM:
      parameters->parm.capture.capability = V4L2_CAP_TIMEPERFRAME;
      parameters->parm.capture.timeperframe = (struct v4l2_fract){1, device.fps};
      return 0;
    case VIDIOC_REQBUFS:
      ((struct v4l2_requestbuffers*)argument)->count = BUFFER_COUNT;
      memset(device.is_queued, 0, sizeof device.is_queued);
      return ftruncate(fd, (off_t)BUFFER_COUNT * BUFFER_BYTES) ? errno : 0;
    case VIDIOC_QUERYBUF:
      buffer->length = BUFFER_BYTES;
      buffer->m.offset = buffer->index * BUFFER_BYTES;
      return 0;
    case VIDIOC_QBUF:
      if (buffer->index >= BUFFER_COUNT || device.is_queued[buffer->index]) return EINVAL;
      device.is_queued[buffer->index] = true;
      return 0;
    case VIDIOC_STREAMON:
      device.is_streaming = true;
      write_log("streaming %.4s\n", (const char*)&device.pixel_format);
      return 0;
    case VIDIOC_STREAMOFF:
      return 0;
    case VIDIOC_DQBUF:
      return dequeue_buffer(fd, buffer);
    default:
      return ENOTTY;
  }
}

int ioctl(int fd, unsigned long request, ...) {
  va_list arguments;
  va_start(arguments, request);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  if (_IOC_TYPE(request) != 'V') return syscall(SYS_ioctl, fd, request, argument);

  for (;;) {
    int error = ENOTTY;
    pthread_mutex_lock(&mutex);
    if (is_device(fd)) {
      error = handle_request(fd, request, argument);
    } else if ((uint32_t)request == VIDIOC_QBUF) {
      write_log("use-after-close\n");  // a packet was freed after its container
    }
    pthread_mutex_unlock(&mutex);
    if (error != EAGAIN || fcntl(fd, F_GETFL) & O_NONBLOCK) {
      errno = error;
      return error ? -1 : 0;
    }
    usleep(1000);
  }
}
