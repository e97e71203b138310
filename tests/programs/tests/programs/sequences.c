/*
 * Makes seeded sequences of rdma_cm calls on three ids, wrong ones included, and prints each result and event.
 * Linux and hns-sim must print the same. Usage: sequences OWN-ADDRESS FIRST-SEED COUNT
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define NEED(condition) ((condition) ? (void)0 : (printf("line %d: %m\n", __LINE__), exit(1)))
#define IDS 3
#define STEPS 40

enum call { BIND, LISTEN, RESOLVE, ROUTE, CONNECT, ACCEPT, ESTABLISH, DISCONNECT, REJECT, NOTIFY, OPTION, ATTRIBUTES, MIGRATE, DESTROY, CALLS };
static const char *const names[] = { "bind", "listen", "resolve", "route", "connect", "accept", "establish", "disconnect",
				     "reject", "notify", "option", "attributes", "migrate", "destroy" };

/* Each id has a channel of its own. `next` is the call that would bring it forward. */
static struct slot { struct rdma_cm_id *id; enum call next; int has_sent, has_recanted; } slots[IDS];
static const char *own;
static unsigned short state[3];
static enum rdma_port_space space;
static int port = 10000;
static FILE *out;

static int pick(int count)
{
	return nrand48(state) % count;
}

static struct sockaddr *at(const char *ip, int number)
{
	static struct sockaddr_in address = { .sin_family = AF_INET };

	inet_pton(AF_INET, ip, &address.sin_addr);
	address.sin_port = htons(number);
	return (struct sockaddr *)&address;
}

static struct rdma_event_channel *new_channel(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();

	NEED(channel && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	return channel;
}

/* Lets every message and event so far arrive, by sending requests of its own to a port where nobody listens. */
static void settle(void)
{
	for (int round = 0; round < 3; round++) {
		struct rdma_cm_id *id;

		NEED(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
		NEED(!rdma_resolve_addr(id, NULL, at(own, 9999), 60000) && !rdma_resolve_route(id, 60000));
		NEED(rdma_connect(id, &(struct rdma_conn_param){ .qp_num = 9999 }) && errno == ECONNREFUSED);
		NEED(!rdma_destroy_id(id));
	}
}

static void destroy(int slot)
{
	struct rdma_event_channel *channel = slots[slot].id->channel;

	/* If an id rejects its own request or reply, Linux goes on sending that, and destroying the id takes a minute. */
	if (!slots[slot].has_recanted) {
		NEED(!rdma_destroy_id(slots[slot].id));
		rdma_destroy_event_channel(channel);
	}
	slots[slot] = (struct slot){ 0 };
}

/* Gives a request's id a free slot, or else refuses it by destroying it. */
static void adopt(struct rdma_cm_id *id)
{
	for (int slot = IDS - 1; slot >= 0; slot--) {
		if (!slots[slot].id) {
			NEED(!rdma_migrate_id(id, new_channel()));
			slots[slot].id = id;
			slots[slot].next = ACCEPT;
			return;
		}
	}
	NEED(!rdma_destroy_id(id));
	settle();
}

static void show_events(int slot)
{
	struct rdma_cm_event *event;

	while (slots[slot].id && !rdma_get_cm_event(slots[slot].id->channel, &event)) {
		struct rdma_cm_event seen = *event;
		struct rdma_conn_param *given = &seen.param.conn;

		/* When this one comes depends on the clock. */
		if (seen.event != RDMA_CM_EVENT_TIMEWAIT_EXIT) {
			fprintf(out, "  %d gets %s, status %d, %d bytes \"%.4s\"", slot, rdma_event_str(seen.event) + 14, seen.status,
				given->private_data_len, given->private_data_len ? (char *)given->private_data : "");
			if (space == RDMA_PS_TCP)
				fprintf(out, ", QP %d, reads %d and %d, retries %d and %d", given->qp_num % 4, given->responder_resources,
					given->initiator_depth, given->retry_count, given->rnr_retry_count);
			fputc('\n', out);
		}
		NEED(!rdma_ack_cm_event(event));
		if (seen.event == RDMA_CM_EVENT_CONNECT_REQUEST)
			adopt(seen.id);
		else if (seen.event == RDMA_CM_EVENT_CONNECT_RESPONSE)
			slots[slot].next = ESTABLISH;
		else if (seen.event == RDMA_CM_EVENT_REJECTED || seen.event == RDMA_CM_EVENT_UNREACHABLE)
			slots[slot].next = DESTROY;
	}
}

static int show_attributes(struct rdma_cm_id *id)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT + pick(3) };
	int mask;

	if (rdma_init_qp_attr(id, &attr, &mask))
		return -1;
	/* One of the ports is chosen by chance, so show only which way round the flow label hashes them. */
	int flow = attr.ah_attr.grh.flow_label, ports[] = { ntohs(rdma_get_src_port(id)), ntohs(rdma_get_dst_port(id)) };

	fprintf(out, " state %d, mask %#x, access %d, QP %d, class %d, rate %d, flow %d, reads %d and %d, retries %d and %d, timeout %d", attr.qp_state,
		mask, attr.qp_access_flags, attr.dest_qp_num % 4, attr.ah_attr.grh.traffic_class, attr.ah_attr.static_rate,
		flow == (ports[0] * 31 + ports[1]) % (1 << 20) ? 1 : flow == (ports[1] * 31 + ports[0]) % (1 << 20) ? 2 : flow,
		attr.max_dest_rd_atomic, attr.max_rd_atomic, attr.retry_cnt, attr.rnr_retry, attr.timeout);
	return 0;
}

static int make(enum call call, int slot)
{
	static const char data[255] = "data";
	static const int lengths[] = { 0, 56, 57, 149, 197 };
	struct rdma_cm_id *id = slots[slot].id;
	struct rdma_event_channel *old = id->channel;
	struct rdma_conn_param given = { data, pick(3) ? 4 : lengths[pick(5)] };
	int choice = pick(4), number = port + !pick(12), on = pick(3) > 0;
	uint8_t small = pick(24);

	given.responder_resources = pick(3), given.initiator_depth = pick(3);
	given.retry_count = pick(10), given.rnr_retry_count = pick(10), given.qp_num = 4 * port + pick(4);
	/* librdmacm would crash. */
	if (!id->verbs && (call == ROUTE || call == CONNECT || call == ACCEPT || call == DISCONNECT))
		return errno = ENODEV;
	switch (call) {
	case BIND: return rdma_bind_addr(id, at(choice == 0 ? "0.0.0.0" : own, number));
	case LISTEN: return rdma_listen(id, choice);
	case RESOLVE: return rdma_resolve_addr(id, NULL, at(own, number), 60000);
	case ROUTE: return rdma_resolve_route(id, 60000);
	case CONNECT: return rdma_connect(id, &given);
	case ACCEPT: return rdma_accept(id, &given);
	case ESTABLISH: return rdma_establish(id);
	case DISCONNECT: return rdma_disconnect(id);
	case REJECT: return rdma_reject(id, data, given.private_data_len);
	case NOTIFY: return rdma_notify(id, IBV_EVENT_COMM_EST);
	case ATTRIBUTES: return show_attributes(id);
	case OPTION:
		fprintf(out, " %d", choice);
		if (choice == RDMA_OPTION_ID_TOS || choice == RDMA_OPTION_ID_ACK_TIMEOUT)
			return rdma_set_option(id, RDMA_OPTION_ID, choice, &small, sizeof(small));
		return rdma_set_option(id, RDMA_OPTION_ID, choice, &on, sizeof(on));
	case MIGRATE:
		NEED(!rdma_migrate_id(id, new_channel()));
		rdma_destroy_event_channel(old);
		return 0;
	default:
		destroy(slot);
		return 0;
	}
}

static void step(void)
{
	/* The first id is mostly a listener, which has little to do once it listens. The last is mostly a request's. */
	int slot = !pick(6) ? pick(IDS) : slots[0].next <= LISTEN ? 0 : slots[2].id ? 1 + pick(2) : 1;

	if (!slots[slot].id) {
		NEED(!rdma_create_id(new_channel(), &slots[slot].id, NULL, space));
		slots[slot].next = slot ? RESOLVE : BIND;
	}
	enum call call = pick(4) ? slots[slot].next : pick(CALLS);

	/* The id of an unread request would stay on the old channel. */
	if (call == MIGRATE)
		show_events(slot);
	fprintf(out, "%d %s", slot, names[call]);
	int failed = make(call, slot);

	fprintf(out, ": %s\n", failed ? strerror(errno) : "ok");
	slots[slot].has_recanted |= slots[slot].has_sent && (failed ? call == ACCEPT || call == ESTABLISH : call == REJECT);
	slots[slot].has_sent |= !failed && (call == CONNECT || call == ACCEPT);
	if (!failed && call < DISCONNECT)
		slots[slot].next = call == LISTEN || call >= CONNECT ? ATTRIBUTES : call + 1;
	else if (!pick(5) && slots[slot].next >= ACCEPT)
		slots[slot].next = slots[slot].next == DISCONNECT || !pick(4) ? DESTROY : DISCONNECT;
	if (call != OPTION && call != ATTRIBUTES && call != BIND)
		settle();
	for (slot = 0; slot < IDS; slot++)
		if (pick(4))
			show_events(slot);
}

/* Prints the sequence of `seed`, unless it has taken so long that a message may have been sent again. */
static int run(int seed)
{
	time_t start = time(NULL);
	size_t length;
	char *text;

	out = open_memstream(&text, &length);
	memcpy(state, (unsigned short[]){ 0x330e, seed, 0 }, sizeof(state));
	space = seed % 5 == 4 ? RDMA_PS_UDP : RDMA_PS_TCP;
	/* Each sequence has ports and QP numbers of its own. */
	port += 2;
	for (int count = 0; count < STEPS; count++)
		step();
	for (int slot = 0; slot < IDS; slot++)
		if (slots[slot].id)
			destroy(slot);
	settle();
	fclose(out);
	int in_time = time(NULL) - start < 4;

	if (in_time)
		printf("== seed %d\n%s", seed, text);
	free(text);
	return in_time;
}

int main(int count, char **arguments)
{
	NEED(count == 4);
	own = arguments[1];
	setlinebuf(stdout);
	for (int seed = atoi(arguments[2]), left = atoi(arguments[3]); left--; seed++)
		for (int tries = 1; !run(seed); tries++)
			NEED(tries < 10);
}
