//! The verbs, each aimed at the QP and CQ in use, or at other objects beside them.

use hns_verbs::sys::{ibv_qp_attr, ibv_qp_attr_mask};

use self::Trait::*;
use super::ledger::{Queue, Standing};
use super::scene::Scene;
use super::table::Health;
use crate::cases::prelude::*;

/// What the table has to know of a verb.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trait {
    /// These five act on the QP or the CQ in use.
    Sends,
    Receives,
    Polls,
    Fails,
    Resets,
    /// Looks through the CQ, or waits for it, without polling.
    VisitsTheCq,
    /// A batch that was open may fail afterwards.
    SpoilsABatch,
    /// Destroys an SRQ whose completions are in the CQ.
    OrphansCompletions,
    ReadsAnEvent,
    OnlyInABatch,
    Needs(Feature),
}

/// It must not sleep or wait for the device, since those are cancellation points.
pub type Action = Box<dyn FnOnce(&mut Scene) + Send>;

pub struct Verb {
    pub name: &'static str,
    traits: &'static [Trait],
    /// Runs before the situation begins, and returns what is to be done inside it.
    pub prepare: fn(&mut Scene) -> Action,
}

impl Verb {
    pub fn has(&self, one: Trait) -> bool {
        self.traits.contains(&one)
    }

    pub fn takes_the_cq(&self) -> bool {
        self.has(Polls) || self.has(Resets) || self.has(VisitsTheCq)
    }
}

macro_rules! verbs {
    ($($name:ident: [$($trait:expr),*],)*) => {
        pub const VERBS: &[Verb] = &[$(Verb {
            name: stringify!($name),
            traits: &[$($trait),*],
            prepare: $name,
        }),*];
    };
}

verbs! {
    post_send: [Sends],
    post_send_list: [Sends],
    post_send_refused: [Sends],
    post_send_until_full: [Sends, VisitsTheCq, SpoilsABatch],
    post_recv: [Receives],
    wr_start: [Sends, OnlyInABatch],
    wr_complete: [Sends, SpoilsABatch],
    wr_abort: [Sends, SpoilsABatch],
    wr_abort_after_failed_complete: [Sends, SpoilsABatch],
    bind_mw: [Sends, Needs(Feature::Windows)],
    poll_cq: [Polls],
    start_poll: [Polls],
    notify_and_modify_cq: [],
    get_async_event: [ReadsAnEvent],
    query_qp: [],
    modify_attribute: [],
    move_to_error: [Fails],
    reset: [Resets],
    reconnect: [Resets],
    reconnect_and_post: [Resets, Sends, SpoilsABatch],
    destroy_qp: [VisitsTheCq],
    destroy_busy_cq_and_pd: [],
    create_neighbour: [],
    post_on_neighbour: [],
    post_on_stalled_neighbour: [],
    poll_and_post_on_neighbour: [Polls],
    get_event_and_post_on_neighbour: [ReadsAnEvent],
    fail_and_post_on_neighbour: [Fails],
    reset_and_post_on_neighbour: [Resets],
    batch_on_neighbour: [],
    fail_neighbour: [],
    reset_neighbour: [VisitsTheCq],
    destroy_neighbour: [VisitsTheCq],
    create_ud_qp: [Needs(Feature::Ud)],
    create_and_destroy_ah: [Needs(Feature::Ud)],
    create_and_destroy_srq: [],
    use_srq: [],
    create_and_destroy_xrc_objects: [Needs(Feature::Xrc)],
    use_xrc_srq: [Needs(Feature::Xrc)],
    destroy_xrc_srq_in_use: [Needs(Feature::Xrc), OrphansCompletions],
    create_and_destroy_cq_with_qp: [],
    register_and_deregister: [],
    alloc_and_dealloc_mw: [Needs(Feature::Windows)],
    alloc_and_dealloc_domains: [],
    query_device_and_port: [],
    query_hnsdv: [Needs(Feature::Hnsdv)],
}

fn act(action: impl FnOnce(&mut Scene) + Send + 'static) -> Action {
    Box::new(action)
}

/// A request with more SGEs than any QP here takes.
fn oversized(scene: &Scene) -> Wr {
    let mut wr = scene.stage.write();
    wr.sges = vec![wr.sges[0]; 40];
    wr
}

fn post_send(_: &mut Scene) -> Action {
    act(|scene| scene.post(1))
}

fn post_send_list(_: &mut Scene) -> Action {
    act(|scene| {
        let stage = scene.stage;
        let list = [stage.write(), stage.write().inline(), stage.write()];
        assert_eq!(scene.try_post(&list), None);
    })
}

fn post_send_refused(_: &mut Scene) -> Action {
    act(|scene| assert_eq!(scene.try_post(&[oversized(scene)]), Some(Errno::EINVAL)))
}

fn post_send_until_full(_: &mut Scene) -> Action {
    act(|scene| {
        let depth = scene.qp().granted().max_send_wr;
        let list = each(0..=depth.into(), |_| scene.stage.write());
        assert_eq!(scene.try_post(&list), Some(Errno::ENOMEM));
    })
}

fn post_recv(_: &mut Scene) -> Action {
    act(|scene| {
        scene.post_receive();
        let bad = [Recv::new(0, oversized(scene).sges)];
        assert_eq!(scene.qp().post_recv(&bad), refused(Errno::EINVAL, 0));
    })
}

fn wr_start(_: &mut Scene) -> Action {
    act(|scene| scene.start_batch())
}

fn wr_complete(_: &mut Scene) -> Action {
    act(|scene| {
        scene.start_batch();
        scene.draft(&scene.stage.write());
        scene.complete_batch().unwrap();
    })
}

fn wr_abort(_: &mut Scene) -> Action {
    act(|scene| {
        scene.start_batch();
        scene.draft(&scene.stage.write());
        scene.abort_batch();
    })
}

fn wr_abort_after_failed_complete(_: &mut Scene) -> Action {
    act(|scene| {
        scene.start_batch();
        scene.draft(&scene.stage.write());
        scene.draft(&oversized(scene));
        assert_eq!(scene.complete_batch(), Err(Errno::EINVAL));
        scene.abort_batch();
    })
}

fn bind_mw(scene: &mut Scene) -> Action {
    let window = scene.stage.rig.pd.alloc_mw().unwrap();
    act(|scene| {
        let (id, memory) = (scene.stage.id(), &scene.stage.memory);
        let bound = window.bind(scene.qp(), id, memory, 0..64, Access::REMOTE_WRITE);
        bound.unwrap();
        scene.ledger.settle_batch(Standing::Accepted);
        scene.enter(id, Queue::Send, Standing::Accepted);
        scene.keep(window);
    })
}

fn poll_cq(_: &mut Scene) -> Action {
    act(|scene| scene.poll())
}

fn start_poll(_: &mut Scene) -> Action {
    act(|scene| scene.record(scene.cq.clone().start_poll()))
}

fn notify_and_modify_cq(_: &mut Scene) -> Action {
    act(|scene| {
        scene.cq.arm(false);
        scene.cq.moderate(4, 10).unwrap();
    })
}

/// The event is the QP's own if it has one, and else a neighbour's.
fn get_async_event(scene: &mut Scene) -> Action {
    let mut failed = scene.qp().raw().addr();
    if scene.combination.health != Health::PeersBadKey {
        let (qp, peer) = scene.neighbour(None);
        scene.post_on(&qp, 1);
        scene.stage.send_bad_key(&peer);
        scene.stage.wait_for_an_unread_event();
        failed = qp.raw().addr();
    }
    act(move |scene| {
        let Event { kind, object } = scene.stage.rig.context.next_event();
        assert_eq!((kind, object), (EventKind::QP_ACCESS_ERR, failed));
    })
}

fn query_qp(_: &mut Scene) -> Action {
    act(|scene| assert_eq!(scene.qp().state(), scene.state))
}

/// The kernel may refuse it for a QP that has failed.
fn modify_attribute(_: &mut Scene) -> Action {
    act(|scene| {
        let attr = ibv_qp_attr {
            min_rnr_timer: 2,
            ..zeroed()
        };
        let mask = ibv_qp_attr_mask::IBV_QP_MIN_RNR_TIMER;
        let outcome = scene.qp().modify(attr, mask);
        assert!(outcome.is_ok() || scene.state == State::ERR, "{outcome:?}");
    })
}

fn move_to_error(_: &mut Scene) -> Action {
    act(|scene| scene.move_to_error())
}

fn reset(_: &mut Scene) -> Action {
    act(|scene| scene.reset())
}

fn reconnect(_: &mut Scene) -> Action {
    act(|scene| {
        scene.reset();
        scene.connect();
    })
}

fn reconnect_and_post(_: &mut Scene) -> Action {
    act(|scene| {
        scene.reset();
        scene.connect();
        scene.post_receive();
        scene.post(1);
    })
}

fn destroy_qp(_: &mut Scene) -> Action {
    act(|scene| {
        scene.qp = None;
        scene.ledger.discard(&[Queue::Send, Queue::Receive]);
    })
}

fn destroy_busy_cq_and_pd(_: &mut Scene) -> Action {
    act(|scene| {
        assert_eq!(scene.cq.refused_destroy(), Errno::EBUSY);
        assert_eq!(scene.stage.rig.pd.refused_destroy(), Errno::EBUSY);
    })
}

fn create_neighbour(_: &mut Scene) -> Action {
    act(|scene| {
        let (qp, _) = scene.neighbour(None);
        scene.post_on(&qp, 1);
    })
}

fn post_on_neighbour(scene: &mut Scene) -> Action {
    let (qp, _) = scene.neighbour(None);
    act(move |scene| scene.post_on(&qp, 1))
}

/// Lends out all of a DCA pool, so that the next ring to come free is the next to be lent.
fn use_up_the_pool(scene: &mut Scene) {
    let context = &scene.stage.rig.context;
    let free = || dv::query_dca(context).unwrap().free_size;
    while scene.combination.kind.dca && free() > 0 {
        let before = free();
        let (qp, _) = scene.neighbour(None);
        scene.post_on(&qp, 1);
        if free() >= before {
            // What was left was less than a ring.
            return;
        }
    }
}

/// Its requests wait in the ring, where a write by the ring's last holder would spoil them.
fn post_on_stalled_neighbour(scene: &mut Scene) -> Action {
    use_up_the_pool(scene);
    let (qp, peer) = scene.neighbour(None);
    act(move |scene| {
        let id = scene.stage.id();
        qp.post_send(&[Wr::new(id, Op::Send, [])]).unwrap();
        scene.expect(id, Queue::Other);
        scene.post_on(&qp, 8);
        scene.later(move |scene| {
            peer.post_recv(&[Recv::new(id, [])]).unwrap();
            scene.stage.far_cq.succeeds(id);
        });
    })
}

/// `first` leaves a DCA QP idle, or has the kernel take its ring. Then a neighbour wants one.
fn then_post_on_neighbour(scene: &mut Scene, first: fn(&mut Scene) -> Action) -> Action {
    let (first, post) = (first(scene), post_on_stalled_neighbour(scene));
    act(|scene| {
        first(scene);
        post(scene);
    })
}

fn poll_and_post_on_neighbour(scene: &mut Scene) -> Action {
    then_post_on_neighbour(scene, poll_cq)
}

fn get_event_and_post_on_neighbour(scene: &mut Scene) -> Action {
    then_post_on_neighbour(scene, get_async_event)
}

fn fail_and_post_on_neighbour(scene: &mut Scene) -> Action {
    then_post_on_neighbour(scene, move_to_error)
}

fn reset_and_post_on_neighbour(scene: &mut Scene) -> Action {
    then_post_on_neighbour(scene, reset)
}

fn batch_on_neighbour(scene: &mut Scene) -> Action {
    let (qp, _) = scene.neighbour(None);
    act(|scene| {
        let wr = [scene.stage.write()];
        qp.post(&wr).unwrap();
        scene.expect(wr[0].id, Queue::Other);
        scene.keep(qp);
    })
}

fn fail_neighbour(scene: &mut Scene) -> Action {
    let (qp, _) = scene.neighbour(None);
    act(|scene| {
        qp.force(State::ERR);
        let wr = [scene.stage.write()];
        qp.post_send(&wr).unwrap();
        let (ledger, flushed) = (&mut scene.ledger, Status::WR_FLUSH_ERR);
        ledger.enter(wr[0].id, Queue::Other, Standing::Accepted, flushed);
        scene.keep(qp);
    })
}

/// A neighbour with a completion among the QP's. The ledger refuses it, should it be polled.
fn doomed_neighbour(scene: &mut Scene) -> Qp {
    let (qp, _) = scene.neighbour(None);
    qp.post_send(&[scene.stage.write()]).unwrap();
    scene.post(1);
    qp
}

fn reset_neighbour(scene: &mut Scene) -> Action {
    let qp = doomed_neighbour(scene);
    act(|scene| {
        qp.force(State::RESET);
        scene.keep(qp);
    })
}

fn destroy_neighbour(scene: &mut Scene) -> Action {
    let qp = doomed_neighbour(scene);
    act(|_| drop(qp))
}

fn create_ud_qp(scene: &mut Scene) -> Action {
    let rig = &scene.stage.rig;
    let ah = rig.pd.create_ah(rig.context.own_address()).unwrap();
    act(|scene| {
        let (stage, cq) = (scene.stage, &scene.cq);
        let spec = QpSpec {
            kind: QpType::UD,
            ..QpSpec::default()
        };
        let qp = stage.rig.pd.create_qp(&spec, cq, cq).unwrap();
        qp.connect(0, &Path::default());
        let ids = [stage.id(), stage.id()];
        let memory = stage.rig.memory(GRH);
        let room = memory.sge(0, GRH);
        qp.post_recv(&[Recv::new(ids[0], [room])]).unwrap();
        let wr = Wr::new(ids[1], Op::Send, []).to(&ah, qp.number(), QKEY);
        qp.post_send(&[wr]).unwrap();
        for id in ids {
            scene.expect(id, Queue::Other);
        }
        scene.keep((qp, ah, memory));
    })
}

fn create_and_destroy_ah(_: &mut Scene) -> Action {
    act(|scene| {
        let rig = &scene.stage.rig;
        rig.pd.create_ah(rig.context.own_address()).unwrap();
    })
}

fn create_and_destroy_srq(_: &mut Scene) -> Action {
    act(|scene| drop(scene.stage.rig.pd.create_srq(8, 1).unwrap()))
}

/// The SRQ has a completion in the CQ already.
fn use_srq(scene: &mut Scene) -> Action {
    let srq = scene.stage.rig.pd.create_srq(8, 1).unwrap();
    let (qp, peer) = scene.neighbour(Some(&srq));
    // A DCA QP may have to hold a ring before it receives.
    scene.post_on(&qp, 1);
    let post = |scene: &mut Scene, srq: &Srq| {
        let id = scene.stage.id();
        srq.post_recv(&[Recv::new(id, [])]).unwrap();
        scene.expect(id, Queue::Other);
    };
    let send = move |scene: &mut Scene| {
        peer.post(&[Wr::new(0, Op::Send, [])]).unwrap();
        scene.stage.far_cq.succeeds(0);
    };
    post(scene, &srq);
    send(scene);
    act(move |scene| {
        post(scene, &srq);
        srq.set_limit(0).unwrap();
        assert_eq!(srq.query().srq_limit, 0);
        assert_eq!(srq.refused_destroy(), Errno::EBUSY);
        scene.later(send);
    })
}

fn create_and_destroy_xrc_objects(_: &mut Scene) -> Action {
    act(|scene| {
        drop(scene.stage.xrc_srq(&scene.cq));
        let xrcd = scene.stage.rig.context.open_xrcd(None).unwrap();
        let target = xrcd.create_qp(|_| ()).unwrap();
        let opened = xrcd.open_qp(target.number()).unwrap();
        assert_eq!(opened.number(), target.number());
    })
}

fn use_xrc_srq(scene: &mut Scene) -> Action {
    scene.use_xrc();
    let number = scene.xrc.as_ref().unwrap().srq.number();
    act(move |scene| {
        scene.post_xrc_receive();
        assert_eq!(scene.xrc.as_ref().unwrap().srq.number(), number);
        scene.later(|scene| scene.send_to_xrc());
    })
}

fn destroy_xrc_srq_in_use(scene: &mut Scene) -> Action {
    scene.use_xrc();
    act(|scene| {
        scene.xrc = None;
        scene.ledger.discard(&[Queue::Xrc]);
    })
}

fn create_and_destroy_cq_with_qp(_: &mut Scene) -> Action {
    act(|scene| {
        let cq = scene.stage.cq();
        let _qp = scene.stage.qp(&cq, None);
        assert_eq!(cq.poll(1), []);
    })
}

fn register_and_deregister(_: &mut Scene) -> Action {
    act(|scene| {
        let mut region = scene.stage.rig.memory(page_size());
        let access = Some(Access::LOCAL_WRITE);
        region.reregister(None, None, access).unwrap();
    })
}

fn alloc_and_dealloc_mw(_: &mut Scene) -> Action {
    act(|scene| drop(scene.stage.rig.pd.alloc_mw().unwrap()))
}

fn alloc_and_dealloc_domains(_: &mut Scene) -> Action {
    act(|scene| {
        let context = &scene.stage.rig.context;
        let td = context.alloc_td(0).unwrap();
        scene.stage.base.parent_domain(Some(&td)).unwrap();
        context.alloc_pd().unwrap();
        assert_eq!(context.alloc_td(1).err(), Some(Errno::EOPNOTSUPP));
    })
}

fn query_device_and_port(_: &mut Scene) -> Action {
    act(|scene| {
        let context = &scene.stage.rig.context;
        context.query_device().unwrap();
        context.query_port(1).unwrap();
    })
}

fn query_hnsdv(_: &mut Scene) -> Action {
    act(|scene| {
        let context = &scene.stage.rig.context;
        assert!(dv::is_supported(context));
        dv::query_device(context).unwrap();
        if scene.combination.kind.dca {
            assert!(dv::query_dca(context).unwrap().attaches > 0);
        }
    })
}
