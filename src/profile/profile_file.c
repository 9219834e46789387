/* SPDX-License-Identifier: MIT */
#include "profile/profile_file.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/thread.h"
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	FORMAT = 1,
	PERIOD_MS = 3000,
};

static struct json_object *range_json(const char *name, uint32_t range,
				      const struct ferry_calls *calls)
{
	struct json_object *entry = json_object_new_object();

	json_add(entry, "name", json_text(name));
	json_add(entry, "from_bytes", json_object_new_uint64(UINT64_C(1) << range >> 1));
	json_add(entry, "calls", json_object_new_uint64(calls->calls));
	json_add(entry, "bytes", json_object_new_uint64(calls->bytes));
	json_add(entry, "ns", json_object_new_uint64(calls->ns));
	json_add(entry, "wait_ns", json_object_new_uint64(calls->wait_ns));
	return entry;
}

struct json_object *calls_json(const char *const *names, size_t n,
			       const struct ferry_calls (*calls)[FERRY_SIZE_RANGES])
{
	struct json_object *list = json_object_new_array();

	for (size_t i = 0; i < n; i++)
		for (uint32_t range = 0; range < FERRY_SIZE_RANGES; range++)
			if (calls[i][range].calls)
				json_add(list, NULL, range_json(names[i], range, &calls[i][range]));
	return list;
}

static struct json_object *profile_json(struct profile_file *file)
{
	struct json_object *root = json_object_new_object();

	json_add(root, "ferry_profile", json_object_new_int(FORMAT));
	json_add(root, "source", json_text(file->source));
	json_add(root, "began", json_object_new_int64(file->began));
	json_add(root, "elapsed_ns", json_object_new_uint64(clock_ns() - file->began_ns));
	json_add(root, "ended", json_object_new_boolean(file->leaving));
	json_add(root, "pid", json_object_new_int(getpid()));
	json_add(root, "host", json_text(file->log->host));
	file->fill(file, root);
	return root;
}

/* A reader finds the old file or the new one, even if the process is killed. Returns an errno. */
static int profile_file_save(struct profile_file *file)
{
	char draft[sizeof(file->name) + 8];
	FILE *to;
	int fd, err;

	snprintf(draft, sizeof(draft), ".%s.draft", file->name);
	fd = openat(file->folder, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW,
		    0666);
	if (fd < 0)
		return errno;
	to = fdopen(fd, "w");
	if (!to) {
		close(fd);
		return ENOMEM;
	}
	err = json_write(to, profile_json(file));
	if (fclose(to) || (!err && renameat(file->folder, draft, file->folder, file->name)))
		err = errno;
	if (err)
		unlinkat(file->folder, draft, 0);
	return err;
}

static void *profile_file_run(void *arg)
{
	struct profile_file *file = arg;

	pthread_mutex_lock(&file->lock);
	for (bool last = false; !last;) {
		int err;

		if (!file->leaving)
			thread_wait(&file->changed, &file->lock, PERIOD_MS * NS_PER_MS);
		last = file->leaving;
		err = profile_file_save(file);
		if (err)
			log_warn(file->log, "cannot write %s in FERRY_PROFILE: %s", file->name,
				 strerror(err));
	}
	pthread_mutex_unlock(&file->lock);
	return NULL;
}

static void profile_file_warn(struct running *r)
{
	struct profile_file *file = (struct profile_file *)r;

	pthread_mutex_lock(&file->lock);
	file->leaving = true;
	pthread_cond_signal(&file->changed);
	pthread_mutex_unlock(&file->lock);
}

static void profile_file_stop(struct running *r)
{
	struct profile_file *file = (struct profile_file *)r;

	if (!file->joined)
		pthread_join(file->thread, NULL);
	file->joined = true;
}

static int folder_open(const char *folder)
{
	char path[PATH_MAX];

	for (size_t n = 1; n <= strlen(folder) && n < sizeof(path); n++) {
		snprintf(path, n + 1, "%s", folder);
		if ((folder[n] == '/' || !folder[n]) && access(path, F_OK) && mkdir(path, 0777) &&
		    errno != EEXIST)
			return -1;
	}
	return open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

int profile_file_open(struct profile_file *file, const char *folder, const char *name)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int err;

	snprintf(file->name, sizeof(file->name), "%s-%s.json", file->source, name);
	file->began_ns = clock_ns();
	file->began = time(NULL);
	file->folder = folder_open(folder);
	pthread_mutex_init(&file->lock, NULL);
	thread_condition_init(&file->changed);
	err = file->folder < 0 ? errno : profile_file_save(file);
	if (err)
		err = error_set(err, "cannot write in %.300s (FERRY_PROFILE): %s", folder,
				strerror(err));
	else
		err = thread_start(&file->thread, "ferry-profile", NULL, profile_file_run, file);
	if (err && file->folder >= 0)
		close(file->folder);
	file->running = (struct running){.warn = profile_file_warn, .stop = profile_file_stop};
	file->open = !err;
	if (file->open)
		running_add(&file->running, &once);
	return err;
}

void profile_file_close(struct profile_file *file)
{
	if (!file->open)
		return;
	running_drop(&file->running);
	profile_file_warn(&file->running);
	profile_file_stop(&file->running);
	close(file->folder);
	pthread_cond_destroy(&file->changed);
	pthread_mutex_destroy(&file->lock);
}
