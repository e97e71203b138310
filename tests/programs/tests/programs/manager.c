/*
 * Prints all that a program sees of the connection manager. Linux and hns-sim must both print manager.txt.
 * Usage: manager OWN-ADDRESS ABSENT-NEIGHBOUR [slow]
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define NEED(condition) ((condition) ? (void)0 : (printf("line %d: %m\n", __LINE__), exit(1)))
#define SHOW(call) printf("%s: %s\n", #call, (call) ? strerror(errno) : "ok")
/* The first of some numbers that no real QP has. */
#define NO_QP 0xf00000

static const char *own;
static int port = 7100;

struct scene {
	struct rdma_cm_id *listener, *active, *passive;
};

static struct sockaddr *at(const char *ip, int number)
{
	static struct sockaddr_in address = { .sin_family = AF_INET };

	inet_pton(AF_INET, ip, &address.sin_addr);
	address.sin_port = htons(number);
	return (struct sockaddr *)&address;
}

static struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	NEED(!rdma_create_id(rdma_create_event_channel(), &id, NULL, space));
	return id;
}

/* Prints the next event of the id's channel, and returns the id that it is about. */
static struct rdma_cm_id *next(const char *who, struct rdma_cm_id *id)
{
	struct rdma_cm_event *event;

	NEED(!rdma_get_cm_event(id->channel, &event));
	id = event->id;
	struct rdma_conn_param *seen = &event->param.conn;
	if (who) {
		printf("%s: %s, status %d", who, rdma_event_str(event->event), event->status);
		if (seen->private_data_len)
			printf(", %d bytes \"%s\"", seen->private_data_len, (char *)seen->private_data);
		if (id->ps == RDMA_PS_UDP)
			printf(", Q_Key %#x\n", event->param.ud.qkey);
		else
			printf(", serves %d, issues %d, retries %d and %d\n", seen->responder_resources,
			       seen->initiator_depth, seen->retry_count, seen->rnr_retry_count);
	}
	NEED(!rdma_ack_cm_event(event));
	return id;
}

static int is_readable(struct rdma_event_channel *channel, int milliseconds)
{
	return poll(&(struct pollfd){ channel->fd, POLLIN }, 1, milliseconds);
}

static void add_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = { .cap = { 4, 4, 1, 1 }, .qp_type = id->qp_type };

	NEED(!rdma_create_qp(id, NULL, &attr));
}

static void show_qp(const char *who, struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	NEED(!ibv_query_qp(id->qp, &attr, IBV_QP_STATE, &init));
	printf("%s: state %d, access %d, serves %d, issues %d, retries %d and %d, GID %d\n", who, attr.qp_state,
	       attr.qp_access_flags, attr.max_dest_rd_atomic, attr.max_rd_atomic, attr.retry_cnt, attr.rnr_retry,
	       attr.ah_attr.grh.sgid_index);
}

/* Sends a request, to a listener or to nobody. */
static struct scene request(const char *title, enum rdma_port_space space, int listens)
{
	struct rdma_conn_param asked = { "hello", 5, 4, 2, 0, 3, 5 };
	struct scene scene = { new_id(space), new_id(space) };

	printf("== %s\n", title);
	NEED(!rdma_bind_addr(scene.listener, at("0.0.0.0", ++port)));
	NEED(!listens || !rdma_listen(scene.listener, 1));
	NEED(!rdma_resolve_addr(scene.active, NULL, at(own, port), 10000));
	next(listens ? NULL : "active", scene.active);
	NEED(!rdma_resolve_route(scene.active, 10000));
	next(listens ? NULL : "active", scene.active);
	add_qp(scene.active);
	NEED(!rdma_connect(scene.active, &asked));
	return scene;
}

static void take_request(struct scene *scene, const char *who)
{
	scene->passive = next(who, scene->listener);
	NEED(rdma_get_src_port(scene->passive) == htons(port));
	add_qp(scene->passive);
}

static struct scene connection(const char *title, int tells)
{
	struct rdma_conn_param granted = { "welcome", 7, 2, 1, 0, 0, 6 };
	struct scene scene = request(title, RDMA_PS_TCP, 1);

	take_request(&scene, tells ? "listener" : NULL);
	NEED(!rdma_accept(scene.passive, &granted));
	next(tells ? "active" : NULL, scene.active);
	next(tells ? "passive" : NULL, scene.passive);
	return scene;
}

static void destroy(struct rdma_cm_id *id)
{
	if (id->qp)
		rdma_destroy_qp(id);
	NEED(!rdma_destroy_id(id));
}

static void connections(void)
{
	struct scene scene = connection("A connection, from start to end", 1);

	show_qp("active", scene.active);
	show_qp("passive", scene.passive);
	NEED(rdma_get_dst_port(scene.passive) == rdma_get_src_port(scene.active));
	SHOW(rdma_notify(scene.passive, IBV_EVENT_COMM_EST));
	SHOW(rdma_disconnect(scene.active));
	next("passive", scene.passive);
	printf("the active side has an event: %d\n", is_readable(scene.active->channel, 100));
	SHOW(rdma_disconnect(scene.passive));
	next("active", scene.active);
	next("active", scene.active);
	next("passive", scene.passive);

	scene = connection("One side is destroyed, and the other's event moves with it", 0);
	struct rdma_event_channel *old = scene.passive->channel;
	destroy(scene.active);
	NEED(is_readable(old, -1));
	SHOW(rdma_migrate_id(scene.passive, rdma_create_event_channel()));
	printf("the old channel has an event: %d\n", is_readable(old, 0));
	next("passive", scene.passive);

	scene = connection("A channel is closed, as when a process ends", 0);
	close(scene.passive->channel->fd);
	next("active", scene.active);
}

static void refusals(const char *absent)
{
	struct scene scene = request("Nobody listens", RDMA_PS_TCP, 0);
	next("active", scene.active);

	scene = request("A rejection", RDMA_PS_TCP, 1);
	take_request(&scene, NULL);
	SHOW(rdma_accept(scene.passive, &(struct rdma_conn_param){ (char[197]){ 0 }, 197 }));
	next("active", scene.active);

	scene = request("A rejection with private data", RDMA_PS_TCP, 1);
	take_request(&scene, NULL);
	SHOW(rdma_reject(scene.passive, "busy", 4));
	next("active", scene.active);

	scene = request("The listener goes with a request unread", RDMA_PS_TCP, 1);
	NEED(is_readable(scene.listener->channel, -1));
	destroy(scene.listener);
	next("active", scene.active);

	puts("== Addresses");
	struct rdma_cm_id *first = new_id(RDMA_PS_TCP), *id = new_id(RDMA_PS_TCP);
	struct rdma_cm_event *event;
	SHOW(rdma_bind_addr(first, at(own, 7000)));
	printf("its device is %s\n", ibv_get_device_name(first->verbs->device));
	SHOW(rdma_bind_addr(id, at(own, 7000)));
	SHOW(rdma_bind_addr(id, at("0.0.0.0", 7000)));
	SHOW(rdma_bind_addr(id, at(absent, 7000)));
	SHOW(rdma_resolve_route(first, 100));
	SHOW(rdma_disconnect(first));
	SHOW(rdma_resolve_addr(new_id(RDMA_PS_TCP), NULL, at("203.0.113.1", 7000), 100));
	id = new_id(RDMA_PS_TCP);
	SHOW(rdma_resolve_addr(id, NULL, at(absent, 7000), 100));
	next("absent", id);
	fcntl(id->channel->fd, F_SETFL, O_NONBLOCK);
	SHOW(rdma_get_cm_event(id->channel, &event));
}

static void datagrams(void)
{
	struct scene scene = request("Datagrams", RDMA_PS_UDP, 1);
	take_request(&scene, "listener");
	SHOW(rdma_accept(scene.passive, &(struct rdma_conn_param){ "here", 4 }));
	next("active", scene.active);

	scene = request("Datagrams, refused", RDMA_PS_UDP, 1);
	take_request(&scene, NULL);
	SHOW(rdma_reject(scene.passive, "busy", 4));
	next("active", scene.active);

	scene = request("Datagrams, with nobody listening", RDMA_PS_UDP, 0);
	next("active", scene.active);
}

static struct rdma_cm_id *routed(int number, uint8_t timeout)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	NEED(!timeout || !rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	NEED(!rdma_resolve_addr(id, NULL, at(own, number), 10000) && next(NULL, id));
	NEED(!rdma_resolve_route(id, 10000) && next(NULL, id));
	return id;
}

static void requests(void)
{
	struct rdma_cm_id *listener = new_id(RDMA_PS_TCP), *first = routed(++port, 10), *second = routed(port, 0), *passive;
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS };
	struct epoll_event edge = { EPOLLIN | EPOLLET };
	int epoll = epoll_create1(0), mask, on = 1;

	puts("== Options, edges, and a QP that is connected already");
	NEED(!rdma_bind_addr(listener, at(own, port)) && !rdma_listen(listener, 0));
	NEED(!epoll_ctl(epoll, EPOLL_CTL_ADD, listener->channel->fd, &edge));
	NEED(!rdma_set_option(first, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){ 32 }, 1));
	for (int count = 0; count < 2; count++) {
		NEED(!rdma_connect(count ? routed(port, 0) : first, &(struct rdma_conn_param){ .qp_num = NO_QP + count }));
		printf("edges: %d\n", epoll_wait(epoll, &edge, 1, 60000));
	}
	NEED(!rdma_init_qp_attr(passive = next(NULL, listener), &attr, &mask));
	printf("the passive side's timeout: %d\n", attr.timeout);
	attr.qp_state = IBV_QPS_RTR;
	NEED(!rdma_init_qp_attr(passive, &attr, &mask));
	printf("its class, which was set after the route: %d\n", attr.ah_attr.grh.traffic_class);
	NEED(!rdma_accept(passive, &(struct rdma_conn_param){ .qp_num = NO_QP + 2 }) && next(NULL, first));
	NEED(!rdma_establish(first) && next(NULL, passive));
	NEED(!rdma_connect(second, &(struct rdma_conn_param){ .qp_num = NO_QP }));
	next("second", second);
	next("first", first);

	puts("== The listener at that port has another address");
	listener = new_id(RDMA_PS_TCP);
	NEED(!rdma_set_option(listener, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &on, sizeof(on)));
	NEED(!rdma_bind_addr(listener, (void *)&(struct sockaddr_in6){ AF_INET6, htons(++port) }) && !rdma_listen(listener, 0));
	NEED(!rdma_connect(first = routed(port, 0), &(struct rdma_conn_param){ .qp_num = NO_QP + 3 }));
	next("active", first);
}

static void show_file(const char *path)
{
	char text[64];
	int fd = open(path, O_RDONLY);

	printf("%s: %s\n", path, read(fd, text, sizeof(text)) < 0 ? strerror(errno) : "ok");
}

static void processes(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;
	struct rlimit limit;

	puts("== Processes");
	errno = 0;
	NEED(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	printf("errno after a success: %d\n", errno);
	if (!fork()) {
		SHOW(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
		channel = rdma_create_event_channel();
		SHOW(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
		/* A daemon may close all that it has not opened itself. */
		for (int fd = 3; fd < 1024; fd++)
			if (!getsockname(fd, &(struct sockaddr){ 0 }, &(socklen_t){ 0 }))
				close(fd);
		usleep(50000);
		/* Only the second of these makes new credentials. */
		SHOW(seteuid(geteuid()) || rdma_bind_addr(id, at(own, 0)));
		SHOW(setuid(getuid()) || rdma_listen(id, 0));
		NEED(!getrlimit(RLIMIT_NOFILE, &limit) && !setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 0, limit.rlim_max }));
		SHOW(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
		_exit(0);
	}
	wait(NULL);
	show_file("/sys/class/infiniband/hns_0/ports/1/gid_attrs/types/0");
	show_file("/sys/class/infiniband/hns_0/ports/1/gid_attrs/types/15");
}

/* Under hns-sim there is no need to sit the time out. */
static void hurry(void)
{
	struct sockaddr_un control = { AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	if (getenv("HNS_SIM_DIR")) {
		snprintf(control.sun_path, sizeof(control.sun_path), "%s/control", getenv("HNS_SIM_DIR"));
		NEED(!connect(fd, (struct sockaddr *)&control, sizeof(control)) && dprintf(fd, "later 80\n") > 0);
	}
}

static void time_outs(void)
{
	struct scene ignored = connection("slow: nobody answers a disconnection", 0);
	NEED(!rdma_disconnect(ignored.active));
	struct scene unread = request("or a request for datagrams", RDMA_PS_UDP, 1);
	struct scene pondered = request("and a listener takes its time", RDMA_PS_TCP, 1);

	hurry();
	next("disconnection", ignored.active);
	next("datagrams", unread.active);
	printf("the request has an event: %d\n", is_readable(pondered.active->channel, 0));
}

int main(int count, char **arguments)
{
	setlinebuf(stdout);
	own = arguments[1];
	connections();
	refusals(arguments[2]);
	datagrams();
	requests();
	processes();
	if (count > 3)
		time_outs();
}
