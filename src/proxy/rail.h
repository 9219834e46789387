/* SPDX-License-Identifier: MIT */
/*
 * A proxy's state. proxy.c starts and ends its threads, and the other files are their work.
 */
#ifndef FERRY_PROXY_RAIL_H
#define FERRY_PROXY_RAIL_H

#include "fabric/endpoint.h"
#include "proxy/arrays.h"
#include "proxy/desc.h"
#include "util/error.h"
#include "util/exit.h"

enum ctrl_kind {
	CTRL_CREDITS = 1,
	CTRL_HEARTBEAT,
	CTRL_ERROR,
	CTRL_PUT_CREDITS,
	CTRL_NOTE,
};

struct credits {
	uint64_t rounds[CHANNELS]; /* that the sender's node has consumed */
	uint64_t asks;		   /* a bit for each channel on which it awaits as many */
};

struct put_credits {
	uint64_t applied; /* of the receiver's puts */
	uint64_t wanted;  /* its sender waits to hear that so many of its own have been */
};

/* Its last word says which round it is of, and so is stored last. */
struct note_msg {
	struct remote_place place; /* of a new array; a free's address is its offset */
	union note_word {
		uint64_t word;
		struct {
			uint64_t bytes : FERRY_OFFSET_BITS;
			uint64_t frees : 1;
			uint64_t error : 9;
			uint64_t round : 16;
		};
	} last;
};

/* A link's puts, each way. All these count from create. */
struct put_link {
	uint64_t posted, credited, asked;
	uint64_t applied, told, wanted;
	uint16_t early[PUT_NUMBERS]; /* by number: 0 until it has come, then 2 + its signal */
	struct note_msg notes[2];    /* by round. A peer is at most one ahead. */
	uint64_t noted;		     /* the last round that it has been sent */
};

/* A registered array, as each rail knows it. */
struct put_array {
	uint64_t offset, bytes;
	struct exposed *exposed[MAX_RAILS];
	struct remote_place own[MAX_RAILS];
	struct remote_place peers[]; /* [rails][links] */
};

/* What a rail keeps about a link. Other threads read the first two. */
struct peer {
	struct heartbeat_post heard;
	int write_error;
	uint32_t parked;     /* writes */
	uint64_t refused_in; /* the last pass over the parked writes that it refused */
	/* By the first rail, which has all credits: the last that it has sent, and each side's
	 * asks. */
	uint64_t credited[CHANNELS], asked[CHANNELS], has_asked[CHANNELS];
	bool ask_due, answer_due; /* a heartbeat that wants an answer, or that is one */
	bool has_left;
	bool error_due, error_heard;
	bool knows_mask; /* it is masked, and has had the one heartbeat that says so */
};

/* What decides on a channel's credit messages, but for each link's own state. */
struct credit_state {
	struct {
		uint64_t progress; /* of the node */
		uint64_t due, asked;
	} of[CHANNELS];
};

struct rail {
	/* The thread's own. */
	alignas(LINE_BYTES) struct proxy *proxy;
	struct endpoint *endpoint;
	uint32_t index, parked;
	pthread_t thread;
	uint64_t head;		   /* descriptors taken */
	uint64_t refused_since_ns; /* for the one at the head, or 0 */
	uint64_t passes;
	struct ferry_desc *park;	  /* as many as the ring holds */
	struct peer *peers;		  /* [links + 1] */
	struct credit_state credits_done; /* for which no link needs a message */
	uint64_t beats;			  /* of the watchdog, that it has seen */
	struct heartbeat news;		  /* the last that all were told unasked */
	bool messages_due, put_credits_due, spreads_error;

	/* With signals. */
	struct put_link *put_links; /* [links] */
	struct exposed *cells;
	uint64_t retired;
	bool is_under_way[FERRY_PUTS_UNDER_WAY]; /* by position: its source is yet to be read */
	struct remote_place note_place;		 /* for the latest round */
	uint64_t noted; /* the last round that all links have been sent; others read it */

	/* The thread holds the lock, but lets another have it that says so. */
	pthread_mutex_t lock;
	bool is_wanted;

	/* For other threads. Each flag follows what it vouches for, which is then never changed. */
	bool has_error_text, has_peers_error;
	int error;
	struct fault peers_error;
	char error_text[ERROR_BYTES];
};

struct proxy {
	struct running running;
	struct proxy_opts o;
	char *window;
	struct host_ctrl *ctrl;
	struct ferry_rings rings; /* only the descriptors */
	uint32_t started, joined;
	uint64_t closing_ns;
	uint32_t closing_ms;	    /* the most that it waits from then */
	uint32_t headers[CHANNELS]; /* see headers_count() */
	bool exited;
	bool settled; /* by the first rail: no rows are on their way in either direction */

	uint16_t link_of[FERRY_MAX_RANKS];
	uint8_t standings[FERRY_MAX_RANKS];

	/* With signals. */
	struct put_array **array_at; /* [MOST_ARRAY_PAGES] */
	struct array_note note;	     /* this rank's, of the latest round */
	uint64_t round;		     /* set after it */

	struct rail rails[MAX_RAILS];
};

static inline bool rank_stands(const struct proxy *p, uint32_t rank, enum standing least)
{
	return !p->o.masks || __atomic_load_n(&p->standings[rank], __ATOMIC_ACQUIRE) >= least;
}

static inline bool link_stands(const struct proxy *p, uint32_t link, enum standing least)
{
	return !p->o.masks || rank_stands(p, p->o.peers[link], least);
}

/* Whether this rank has given its peer up, though that may still be in its view. */
static inline bool link_is_masked(const struct proxy *p, uint32_t link)
{
	return p->o.masks && has_masked(p->ctrl, p->o.peers[link]);
}

static inline struct put_array *array_at(const struct proxy *p, uint64_t offset)
{
	return p->array_at[offset / ARRAY_PAGE_BYTES % MOST_ARRAY_PAGES];
}

static inline uint64_t progress_of(const struct proxy *p, uint32_t local_rank, uint32_t channel)
{
	const struct host_ctrl *ctrl =
		(struct host_ctrl *)(p->o.windows + local_rank * p->o.layout.bytes);

	/* Pairs with the store in credit_report(): that rank has read those rounds. */
	return __atomic_load_n(&ctrl->progress[channel], __ATOMIC_ACQUIRE);
}

static inline uint64_t node_progress(const struct proxy *p, uint32_t channel)
{
	uint64_t least = UINT64_MAX;

	for (uint32_t local_rank = 0; local_rank < p->o.local_ranks; local_rank++) {
		uint64_t progress;

		if (p->o.masks && local_rank != p->o.local_rank &&
		    !rank_stands(p, p->o.local_members[local_rank], STANDING_MEMBER))
			continue;
		progress = progress_of(p, local_rank, channel);
		least = MIN(least, progress);
	}
	return least;
}

static inline uint64_t *signal_of(const struct proxy *p, uint32_t reader, uint32_t link,
				  uint32_t channel, uint32_t signal)
{
	return host_signal(&p->o.layout, p->window, reader, link, channel, signal);
}

/*
 * Pairs with wait_long(). Credits may overtake each other, and a rail that has counted a call's
 * header may still be raising its signal when another has the next call's.
 */
static inline void signal_raise(uint64_t *signal, uint64_t seq)
{
	uint64_t was = __atomic_load_n(signal, __ATOMIC_RELAXED);

	while (was < seq && !__atomic_compare_exchange_n(signal, &was, seq, true, __ATOMIC_RELEASE,
							 __ATOMIC_RELAXED))
		;
}

/* For another thread, which may use the rail's endpoint between the two. */
static inline void rail_pause(struct rail *r)
{
	__atomic_store_n(&r->is_wanted, true, __ATOMIC_RELAXED);
	pthread_mutex_lock(&r->lock);
	__atomic_store_n(&r->is_wanted, false, __ATOMIC_RELAXED);
}

static inline void rail_resume(struct rail *r)
{
	pthread_mutex_unlock(&r->lock);
}

/* rail.c. A poll returns how much it did, or an error. */
int rail_poll(struct rail *r);
bool rail_has_sent(const struct rail *r, uint32_t link);
void rail_keep_error_text(struct rail *r);
int arrival_refuse(const struct proxy *p, uint32_t imm_data);

/* credits.c. Sending returns the messages that it sent. */
int credits_send(struct rail *r);
void credits_received(struct rail *r, uint32_t link, struct credits credits);

/* puts.c. Posting returns -EAGAIN while the put at the head must wait. */
int put_post(struct rail *r, struct ferry_desc d);
void put_sent(void *rail, uint32_t cookie);
int put_arrived(struct rail *r, uint32_t imm_data);
void put_credits_send(struct rail *r, bool settles);
void put_credits_received(struct rail *r, uint32_t link, struct put_credits credits);
bool puts_are_settled(const struct rail *r);

/* arrays.c */
void notes_send(struct rail *r);
void note_received(struct rail *r, uint32_t link, struct note_msg note);
void arrays_forget(struct proxy *p);

/* ctrl_msg.c. Sending returns the credits that it sent. */
void ctrl_listen(struct rail *r);
int ctrl_send(struct rail *r);
void farewells_send(struct rail *r);

#endif
