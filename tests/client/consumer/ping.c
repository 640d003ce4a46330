/* Joins a group of one rank from plain C, and sends an empty command. */
#include <expertd/expertd.h>
#include <stdio.h>

int main(void) {
  const expertd_join_options options = {.size = sizeof options, .group = "ping", .ranks = 1};
  const expertd_launch launch = {0};
  expertd_group* group = NULL;
  if (expertd_join(&options, &group) || expertd_ping(group, &launch) ||
      expertd_quiet(group, NULL) || expertd_leave(group)) {
    fprintf(stderr, "%s\n", expertd_last_error()->message);
    return 1;
  }
  printf("expertd %s answered\n", expertd_version());
  return 0;
}
