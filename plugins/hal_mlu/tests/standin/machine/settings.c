/* The environment variables that shape the machine and make it misbehave. */
#include "machine.h"

int setting(const char *name, int place, int otherwise) {
  const char *text = getenv(name);
  for (; text && place > 0; place--) {
    text = strchr(text, ',');
    if (text) text++;
  }
  return text && *text ? atoi(text) : otherwise;
}

bool has_quirk(const char *name) {
  const char *text = getenv("STANDIN_QUIRKS");
  return text && strstr(text, name);
}

/* STANDIN_FAIL is a comma list of function=code, read at each call. */
int injected_error(const char *function) {
  const char *text = getenv("STANDIN_FAIL");
  size_t length = strlen(function);
  while (text) {
    if (!strncmp(text, function, length) && text[length] == '=') return atoi(text + length + 1);
    text = strchr(text, ',');
    if (text) text++;
  }
  return 0;
}
