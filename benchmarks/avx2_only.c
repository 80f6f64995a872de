/* Hides AVX-512, VNNI and AMX from a process, so that its libraries pick the code that they run on an AVX2 processor.
 *
 * ONNX Runtime has no switch for that. Linux can make the CPUID instruction fault on Intel's processors, and this
 * answers in its place. Preload it. The timings are still this processor's, and not those of an older one.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <errno.h>
#include <linux/fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

/* The bits to clear in leaf 7. */
static const unsigned EBX = 0xdc230000, ECX = 0x00005e42, EDX = 0x03c0010c, SUBLEAF_EAX = 0x00a00030;
static int is_on;

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static int real_sigaction(int number, const struct sigaction *action, struct sigaction *old) {
  int (*next)(int, const struct sigaction *, struct sigaction *) = dlsym(RTLD_NEXT, "sigaction");
  return next(number, action, old);
}

static void answer(int number, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (info->si_code != SI_KERNEL || memcmp((void *)registers[REG_RIP], "\x0f\xa2", 2)) {
    signal(number, SIG_DFL); /* a real fault, which now happens again */
    return;
  }
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && subleaf == 0) b &= ~EBX, c &= ~ECX, d &= ~EDX;
  if (leaf == 7 && subleaf == 1) a &= ~SUBLEAF_EAX, d = 0;
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

/* Python's faulthandler would take the signal. */
int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
  return real_sigaction(number, is_on && number == SIGSEGV ? NULL : action, old);
}

/* Python reads the list of instructions with this. */
int open64(const char *path, int flags, mode_t mode) {
  if (!is_on || strcmp(path, "/proc/cpuinfo")) return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
  FILE *real = fopen(path, "r");
  int copy = memfd_create("cpuinfo", MFD_CLOEXEC);
  char word[256], after;
  while (fscanf(real, "%255s%c", word, &after) == 2)
    if (!strstr(word, "avx512") && !strstr(word, "vnni") && !strstr(word, "amx")) dprintf(copy, "%s%c", word, after);
  fclose(real);
  lseek(copy, 0, SEEK_SET);
  return copy;
}

__attribute__((constructor)) static void start(void) {
  if (!strcmp(program_invocation_short_name, "java")) return; /* which needs the signal, and runs no model */
  struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
  real_sigaction(SIGSEGV, &action, NULL);
  if (allow_cpuid(0)) {
    fputs("This processor or kernel cannot hide instructions.\n", stderr);
    exit(1);
  }
  is_on = 1;
}
