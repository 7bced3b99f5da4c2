// Calls a kernel library's functions for a process of another architecture: emulator LIBRARY MEMORY_FILE.
//
// It prints where it has mapped the file. Then it answers each line "name and six integers" with the call's result.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return fprintf(stderr, "%s\n", dlerror());
  const int file = open(arguments[2], O_RDWR);
  printf("%ld\n", (long)mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  fflush(stdout);
  char name[64];
  long a[6];
  while (scanf("%63s %ld %ld %ld %ld %ld %ld", name, a, a + 1, a + 2, a + 3, a + 4, a + 5) == 7) {
    const auto function = (long (*)(long, long, long, long, long, long))dlsym(library, name);
    if (!function) return fprintf(stderr, "%s\n", dlerror());
    printf("%ld\n", function(a[0], a[1], a[2], a[3], a[4], a[5]));
    fflush(stdout);
  }
}
