/* SPDX-License-Identifier: MIT */
#include "profile/profile_file.h"
#include "profile/json.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/thread.h"
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	FORMAT = 1,
	PERIOD_MS = 3000,
};

void profile_file_calls(FILE *to, const char *field, const char *const *names, size_t n,
			const struct ferry_calls (*calls)[FERRY_SIZE_RANGES])
{
	const char *comma = "";

	fprintf(to, ",\n\"%s\": [", field);
	for (size_t i = 0; i < n * FERRY_SIZE_RANGES; i++) {
		const struct ferry_calls *c = &calls[i / FERRY_SIZE_RANGES][i % FERRY_SIZE_RANGES];

		if (!c->calls)
			continue;
		fprintf(to, "%s\n{\"name\": ", comma);
		json_text(to, names[i / FERRY_SIZE_RANGES], true);
		fprintf(to,
			", \"from_bytes\": %" PRIu64 ", \"calls\": %" PRIu64 ", \"bytes\": %" PRIu64
			", \"ns\": %" PRIu64 ", \"wait_ns\": %" PRIu64 "}",
			UINT64_C(1) << i % FERRY_SIZE_RANGES >> 1, c->calls, c->bytes, c->ns,
			c->wait_ns);
		comma = ",";
	}
	fputs("]", to);
}

void profile_file_operations(FILE *to, const char *const *names, size_t n,
			     const struct ferry_calls (*calls)[FERRY_SIZE_RANGES])
{
	profile_file_calls(to, "operations", names, n, calls);
}

/* A reader finds the old file or the new one, even if the process is killed. Returns an errno. */
static int profile_file_save(struct profile_file *s)
{
	char draft[sizeof(s->name) + 8];
	FILE *to;
	int fd, err;

	snprintf(draft, sizeof(draft), ".%s.draft", s->name);
	fd = openat(s->folder, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0666);
	to = fd < 0 ? NULL : fdopen(fd, "w");
	if (!to)
		return fd < 0 ? errno : (close(fd), ENOMEM);
	fprintf(to,
		"{\"ferry_profile\": %d, \"source\": \"%s\", \"began\": %lld, \"elapsed_ns\": %" PRIu64
		", \"ended\": %s, \"pid\": %d, \"host\": ",
		FORMAT, s->source, (long long)s->began, clock_ns() - s->began_ns,
		s->leaving ? "true" : "false", getpid());
	json_text(to, s->log->host, true);
	s->write(s, to);
	fputs("}\n", to);
	err = ferror(to) ? EIO : 0;
	if (fclose(to) || (!err && renameat(s->folder, draft, s->folder, s->name)))
		err = errno;
	if (err)
		unlinkat(s->folder, draft, 0);
	return err;
}

static void *profile_file_run(void *arg)
{
	struct profile_file *s = arg;

	pthread_mutex_lock(&s->lock);
	for (bool last = false; !last;) {
		int err;

		if (!s->leaving)
			thread_wait(&s->changed, &s->lock, PERIOD_MS * NS_PER_MS);
		last = s->leaving;
		err = profile_file_save(s);
		if (err)
			log_warn(s->log, "cannot write %s in FERRY_PROFILE: %s", s->name,
				 strerror(err));
	}
	pthread_mutex_unlock(&s->lock);
	return NULL;
}

static void profile_file_warn(struct running *r)
{
	struct profile_file *s = (struct profile_file *)r;

	pthread_mutex_lock(&s->lock);
	s->leaving = true;
	pthread_cond_signal(&s->changed);
	pthread_mutex_unlock(&s->lock);
}

static void profile_file_stop(struct running *r)
{
	struct profile_file *s = (struct profile_file *)r;

	if (!s->joined)
		pthread_join(s->thread, NULL);
	s->joined = true;
}

static int folder_open(const char *folder)
{
	char path[SETTING_BYTES];

	for (size_t n = 1; n <= strlen(folder) && n < sizeof(path); n++) {
		snprintf(path, n + 1, "%s", folder);
		if ((folder[n] == '/' || !folder[n]) && access(path, F_OK) && mkdir(path, 0777) &&
		    errno != EEXIST)
			return -1;
	}
	return open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

int profile_file_open(struct profile_file *s, const char *folder, const char *name)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int err;

	snprintf(s->name, sizeof(s->name), "%s-%s.json", s->source, name);
	s->began_ns = clock_ns();
	s->began = time(NULL);
	s->folder = folder_open(folder);
	pthread_mutex_init(&s->lock, NULL);
	thread_condition_init(&s->changed);
	err = s->folder < 0 ? errno : profile_file_save(s);
	err = err ? error_set(err, "cannot write in %.300s (FERRY_PROFILE): %s", folder,
			      strerror(err))
		  : thread_start(&s->thread, "ferry-profile", NULL, profile_file_run, s);
	if (err && s->folder >= 0)
		close(s->folder);
	s->running = (struct running){.warn = profile_file_warn, .stop = profile_file_stop};
	s->open = !err;
	if (s->open)
		running_add(&s->running, &once);
	return err;
}

void profile_file_close(struct profile_file *s)
{
	if (!s->open)
		return;
	running_drop(&s->running);
	profile_file_warn(&s->running);
	profile_file_stop(&s->running);
	close(s->folder);
	pthread_cond_destroy(&s->changed);
	pthread_mutex_destroy(&s->lock);
}
