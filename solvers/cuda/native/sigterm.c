// A deadline for Python's handler of SIGTERM, which runs only once the main thread is back in bytecode.

#define _GNU_SOURCE
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static void (*pythons_handler)(int);
static int limit_s;

static void on_sigterm(int number) {
#ifdef SYS_timer_create
    // The timer repeats the signal, which then has its default action. Raw system calls are safe in a handler.
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGTERM};
    struct itimerspec deadline = {.it_value.tv_sec = limit_s};
    int timer;
    if (!syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer))
        syscall(SYS_timer_settime, timer, 0, &deadline, NULL);
#endif
    pythons_handler(number);
}

// Call it after Python has set its handler. The process then dies at most so many seconds after a SIGTERM.
void convtune_limit_sigterm(int seconds) {
    struct sigaction action;
    sigaction(SIGTERM, NULL, &action);
    pythons_handler = action.sa_handler;
    limit_s = seconds;
    action.sa_handler = on_sigterm;
    action.sa_flags |= SA_RESETHAND;
    sigaction(SIGTERM, &action, NULL);
}
