/* What long-running programs do, under hns-sim or Linux. Usage: daemon CASE CARDS-ADDRESS. It exits with 0 if that has worked. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <net/if.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#define NEED(condition) ((condition) ? (void)0 : (printf("line %d: %m\n", __LINE__), exit(1)))

static struct sockaddr_in place = { AF_INET };

/* Null while the card is away. */
static struct rdma_cm_id *bound(void)
{
	struct rdma_cm_id *id;

	NEED(!rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
	return rdma_bind_addr(id, (void *)&place) ? NULL : id;
}

/* Gives the id a QP that is connected to itself. */
static struct rdma_cm_id *looped(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = { .cap = { 16, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
				    .ah_attr = { .is_global = 1, .port_num = 1, .grh.sgid_index = 3 } };

	NEED(id && !rdma_create_qp(id, NULL, &init) && !ibv_query_gid(id->verbs, 1, 3, &attr.ah_attr.grh.dgid));
	attr.dest_qp_num = id->qp->qp_num;
	NEED(!ibv_modify_qp(id->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTS;
	NEED(!ibv_modify_qp(id->qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
			    IBV_QP_MAX_QP_RD_ATOMIC));
	return id;
}

static void write_once(struct rdma_cm_id *id)
{
	struct ibv_send_wr request = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED }, *bad;
	struct ibv_wc wc;

	NEED(!ibv_post_send(id->qp, &request, &bad));
	while (!ibv_poll_cq(id->send_cq, 1, &wc))
		;
	NEED(!wc.status);
}

static void reset_the_card(void)
{
	struct sockaddr_un control = { AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	if (!getenv("HNS_SIM_DIR"))
		return NEED(!system("tell-card reset global"));
	snprintf(control.sun_path, sizeof(control.sun_path), "%s/control", getenv("HNS_SIM_DIR"));
	NEED(!connect(fd, (void *)&control, sizeof(control)) && dprintf(fd, "fatal\n") > 0);
}

static void recover(void)
{
	struct rdma_cm_id *old = looped(bound()), *new;
	struct rdma_cm_event *event;

	reset_the_card();
	NEED(!rdma_get_cm_event(old->channel, &event) && event->event == RDMA_CM_EVENT_DEVICE_REMOVAL);
	while (!(new = bound()))
		sleep(1);
	NEED(rdma_listen(old, 0) && errno == ENXIO);
	write_once(looped(new));
}

static struct rdma_event_channel *shared_channel;
static pthread_barrier_t channel_made;

/* Returns the errno of a command on the channel. */
static void *try_channel(void *waits)
{
	struct rdma_cm_id *id;

	if (waits)
		pthread_barrier_wait(&channel_made);
	return (void *)(long)(rdma_create_id(shared_channel, &id, NULL, RDMA_PS_TCP) ? errno : 0);
}

static void *keep_capabilities(void *unused)
{
	NEED(!prctl(PR_SET_KEEPCAPS, 1));
	return try_channel(NULL);
}

static long result_of(pthread_t thread)
{
	void *result;

	NEED(!pthread_join(thread, &result));
	return (long)result;
}

/* Credentials are each thread's own, unless it has inherited them. */
static void drop_root(void)
{
	pthread_t older, newer;

	NEED(!pthread_barrier_init(&channel_made, NULL, 2) && !pthread_create(&older, NULL, try_channel, &channel_made));
	NEED(!setgid(65534) && !setuid(65534));
	write_once(looped(bound()));
	shared_channel = rdma_create_event_channel();
	pthread_barrier_wait(&channel_made);
	NEED(result_of(older) == EACCES);
	NEED(!pthread_create(&newer, NULL, keep_capabilities, NULL) && result_of(newer) == EACCES);
	NEED(!pthread_create(&newer, NULL, try_channel, NULL) && !result_of(newer) && !try_channel(NULL));
}

static struct rdma_cm_id *handlers_id;
static volatile sig_atomic_t handled;

static void on_alarm(int number)
{
	write_once(handlers_id);
	handled++;
}

static void post_in_a_handler(void)
{
	struct rdma_cm_id *id = looped(bound());

	handlers_id = looped(bound());
	signal(SIGALRM, on_alarm);
	for (int count = 0; count < 2000; count++) {
		NEED(!setitimer(ITIMER_REAL, &(struct itimerval){ .it_value.tv_usec = 1 + count % 40 }, NULL));
		write_once(id);
	}
	NEED(handled > 0);
}

static void post_with_every_signal_blocked(void)
{
	struct sigevent event = { .sigev_notify = SIGEV_THREAD, .sigev_notify_function = (void *)on_alarm };
	sigset_t all, others;
	timer_t timer;

	handlers_id = looped(bound());
	signal(SIGALRM, on_alarm);
	NEED(!sigfillset(&all) && !sigprocmask(SIG_SETMASK, &all, NULL));
	others = all;
	sigdelset(&others, SIGALRM);
	NEED(!raise(SIGALRM) && sigsuspend(&others));
	NEED(!raise(SIGALRM) && ppoll(NULL, 0, NULL, &others));
	NEED(!raise(SIGALRM) && pselect(0, NULL, NULL, NULL, NULL, &others));
	NEED(!raise(SIGALRM) && epoll_pwait(epoll_create(1), &(struct epoll_event){}, 1, -1, &others) && handled == 4);
	NEED(!timer_create(CLOCK_MONOTONIC, &event, &timer));
	NEED(!timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_nsec = 1 }, NULL));
	while (handled < 5)
		usleep(1000);
}

/* A CQ whose events have all been read goes without a trace on its channel. */
static void destroy_beside_an_unread_event(void)
{
	struct rdma_cm_id *first = bound(), *second = bound();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(first->verbs);
	struct epoll_event edge = { EPOLLIN | EPOLLET };
	int epoll = epoll_create(1);
	struct ibv_cq *cq;
	void *context;

	for (struct rdma_cm_id *id = first; id; id = id == first ? second : NULL) {
		struct ibv_cq *own = ibv_create_cq(id->verbs, 1, NULL, channel, 0);
		struct ibv_qp_init_attr init = { .send_cq = own, .recv_cq = own, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
		struct ibv_recv_wr request = {}, *bad;

		NEED(!rdma_create_qp(id, NULL, &init) && !ibv_req_notify_cq(own, 0) && !ibv_post_recv(id->qp, &request, &bad));
		NEED(!ibv_modify_qp(id->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
		if (id == first)
			NEED(!ibv_get_cq_event(channel, &cq, &context));
	}
	NEED(!epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &edge) && epoll_wait(epoll, &edge, 1, -1) == 1);
	ibv_ack_cq_events(cq, 1);
	NEED(!ibv_destroy_qp(first->qp) && !ibv_destroy_cq(cq) && !epoll_wait(epoll, &edge, 1, 0));
}

/* What rdma_write_cm_event sends, which older librdmacm lacks. */
static void write_an_event(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	uint32_t id, event[82];
	struct { uint32_t command; uint16_t in, out; uint64_t words[4]; } create = { 0, 24, 4, { 7, (uintptr_t)&id, RDMA_PS_TCP } };

	NEED(write(channel->fd, &create, sizeof(create)) > 0);
	typeof(create) put = { 24, 24, 0, { id, 18 | 5ull << 32, 99 } }, get = { 12, 8, sizeof(event), { (uintptr_t)event } };

	NEED(write(channel->fd, &put, sizeof(put)) > 0 && write(channel->fd, &get, sizeof(get)) > 0);
	NEED(!memcmp(event, (uint32_t[]){ 7, 0, id, 18, 5, 99 }, 6 * sizeof(*event)));
}

static void find_the_second_cards_address(void)
{
	FILE *file = fopen("/sys/class/infiniband/hns_1/ports/1/gid_attrs/ndevs/3", "r");
	struct ifreq request;

	NEED(file && fscanf(file, "%15s", request.ifr_name) == 1 && if_nametoindex(request.ifr_name));
	NEED(!ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCGIFADDR, &request));
	NEED(((struct sockaddr_in *)&request.ifr_addr)->sin_addr.s_addr == place.sin_addr.s_addr);
}

#define CASE(name) if (!strcmp(arguments[1], #name)) return name(), 0

int main(int count, char **arguments)
{
	NEED(count == 3 && inet_aton(arguments[2], &place.sin_addr));
	CASE(recover);
	CASE(drop_root);
	CASE(post_in_a_handler);
	CASE(post_with_every_signal_blocked);
	CASE(destroy_beside_an_unread_event);
	CASE(write_an_event);
	CASE(find_the_second_cards_address);
	return 2;
}
