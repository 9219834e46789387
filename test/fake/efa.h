/* SPDX-License-Identifier: MIT */
/* The fake EFA device: as much of rdma-core as libfabric's efa provider calls. */
#ifndef FERRY_FAKE_EFA_H
#define FERRY_FAKE_EFA_H

#include "test/fake/wire.h"
#include <infiniband/verbs.h>

enum {
	MTU = 8928,
	INLINE_BYTES = 32,
	QUEUE_PAIRS = 1024,
	MOST_ENTRIES = 1 << 20,
	NO_HANDLE = 0xffff,
};

/* ---- efadv.h's binary interface, which older copies of that header lack parts of ---- */

enum efa_capability {
	CAN_READ = 1,
	CAN_RETRY = 2,
	CAN_NAME_SENDER = 4,
	CAN_WRITE = 8,
	CAN_SKIP_RECEIVE = 16,
};

struct efa_device_attr {
	uint64_t comp_mask;
	uint32_t sends, receives;
	uint16_t send_pieces, receive_pieces, inline_bytes, reserved;
	uint32_t capabilities, rdma_bytes;
};

struct efa_ah_attr {
	uint64_t comp_mask;
	uint16_t number;
};

struct efa_qp_attr {
	uint64_t comp_mask;
	uint32_t type;
	uint16_t flags; /* bit 0: immediates take no receive */
};

struct efa_cq_ops {
	uint64_t comp_mask;
	int (*read_sender)(struct efa_cq_ops *ops, union ibv_gid *gid);
	bool (*is_unsolicited)(struct efa_cq_ops *ops);
};

int efadv_query_device(struct ibv_context *context, struct efa_device_attr *attr, uint32_t bytes);
int efadv_query_ah(struct ibv_ah *ah, struct efa_ah_attr *attr, uint32_t bytes);
int efadv_query_mr(struct ibv_mr *mr, void *attr, uint32_t bytes);
int efadv_query_cq(struct ibv_cq *cq, void *attr, uint32_t bytes);
int efadv_query_qp_wqs(struct ibv_qp *qp, void *sends, void *receives, uint32_t bytes);
struct efa_cq_ops *efadv_cq_from_ibv_cq_ex(struct ibv_cq_ex *cq);
struct ibv_cq_ex *efadv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr,
				  void *efa_attr, uint32_t bytes);
struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
				  struct efa_qp_attr *efa_attr, uint32_t bytes);

/* The device's own statuses, which a completion gives as its vendor's error. */
enum efa_status {
	BAD_LOCAL_KEY = 5,
	TOO_LONG = 6,
	BAD_REMOTE_KEY = 7,
	BAD_QUEUE_PAIR = 9,
	NO_RECEIVE = 10,
	RECEIVE_TOO_SHORT = 11,
	UNRESPONSIVE = 13,
	UNKNOWN_PEER = 14,
	FEATURE_MISMATCH = 18,
};

/* ---- efa_device.c ---- */

uint32_t efa_capabilities(void);
uint32_t efa_nic(const struct ibv_context *context);

/* A NIC's name on the network, which is the low half of its GID. */
uint64_t efa_name(const struct ibv_context *context);
union ibv_gid efa_gid(uint64_t name);

/* These need the wire's lock. The last gives NULL if the key does not allow that access. */
uint64_t ah_name(const struct ibv_ah *ah);
uint16_t ah_find(const struct ibv_context *context, uint64_t name);
char *mr_reach(const struct ibv_pd *pd, struct ibv_sge range, unsigned access);

/* ---- efa_cq.c ---- */

struct entry {
	uint64_t id, sender;
	enum ibv_wc_opcode opcode;
	uint32_t status, bytes, immediate, flags, qp, sender_qp, sender_ah;
	bool is_unsolicited;
};

struct cq {
	struct ibv_cq_ex ex;
	struct efa_cq_ops ops;
	struct fake_plan *plan;
	struct entry current;
	uint32_t qp; /* the one that uses it, or 0 */
	_Atomic uint32_t head, tail;
	_Atomic uint32_t unread;   /* immediates */
	_Atomic uint32_t unpolled; /* sends, which hold their places in the queue until then */
	struct entry entries[];
};

struct ibv_cq_ex *cq_create(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr);
void cq_add(struct cq *cq, struct entry entry);

/* ---- efa_qp.c ---- */

int sends_post(struct ibv_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **refused);
int receives_post(struct ibv_qp *qp, struct ibv_recv_wr *list, struct ibv_recv_wr **refused);

#endif
