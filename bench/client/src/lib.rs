//! What the benchmark's client can measure. As a shared library, this crate also has the [`empty`] functions.

#[allow(unsafe_code)]
pub mod empty;

/// How many QPs share the CQ of [`Completions::Spread`].
pub const SPREAD: usize = 1024;
/// How many QPs a cold row has, unless it says otherwise.
pub const COLD: usize = 1000;

/// The function inside which instructions are counted.
pub const MEASURED: &str = "hns_bench_measured";
/// The function that is called after each [`MEASURED`], for tracers that cannot see a return.
pub const FINISHED: &str = "hns_bench_finished";

/// How a row's queues are locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Locking {
    /// As in an unchanged program that uses each queue from one thread.
    OneThread,
    /// The same after another thread has used the queue, so that our lock has lost its bias.
    Revoked,
    /// In a thread domain, where the C provider does not lock either.
    ThreadDomain,
}

impl Locking {
    /// Every kind. The client is told one by its index.
    pub const ALL: [Self; 3] = [Self::OneThread, Self::Revoked, Self::ThreadDomain];
}

/// The shape of a send request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// An RDMA write from one SGE.
    OneSge,
    /// An RDMA write of so many inline bytes.
    Inline(u32),
    /// Sixteen of [`Self::OneSge`] for one doorbell.
    List,
    /// An RDMA write from so many SGEs.
    Sges(u32),
    /// A UD send from one SGE.
    Datagram,
    /// A fetch and add.
    Atomic,
    /// [`Self::OneSge`], on a card that has direct WQE.
    Direct,
    /// [`Self::OneSge`], on each of so many QPs in random order.
    Cold(usize),
    /// [`Self::OneSge`], on each of [`COLD`] QPs in the order of their creation.
    InTurn,
}

/// What one call posts to a receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receives {
    /// The requests in the list.
    pub list: usize,
    /// The SGEs in each.
    pub sges: u32,
}

/// What a CQ holds when it is polled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completions {
    /// Sends of one QP.
    Sends,
    /// Receives of one QP.
    Receives,
    /// Receives of one QP, each with its 32 bytes in the completion.
    Inline,
    /// Receives of one QP, through an SRQ.
    Shared,
    /// Receives of one UD QP.
    Datagrams,
    /// Sends, of each of [`COLD`] QPs in random order.
    Cold,
    /// Sends, of each of [`SPREAD`] QPs in random order.
    Spread,
    /// Nothing.
    None,
}

/// A row of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Row {
    /// `ibv_post_send`.
    PostSend(Request),
    /// `ibv_wr_*`.
    Builder(Request),
    /// `ibv_post_recv`.
    PostRecv(Receives),
    /// The same on HIP08 with an old kernel, which may use inline receives without saying so.
    Hip08Recv(Receives),
    /// `ibv_post_recv`, on each of [`COLD`] QPs in random order.
    ColdRecv,
    /// The same on queues that are kept full, so that each post takes the only free slot.
    Refill,
    /// `ibv_post_srq_recv`.
    PostSrqRecv(Receives),
    /// `ibv_poll_cq`, for this many entries a call.
    PollCq(Completions, usize),
    /// `ibv_start_poll`, reading this many entries before `ibv_end_poll`.
    StartPoll(Completions, usize),
    /// A post and a poll by turns on a queue that is half full, as in perftest's bandwidth tests.
    Perftest,
    /// One post and the poll that drains the QP, which is where DCA would cost most.
    PostAndPoll,
}

impl Row {
    /// Every row. The client is told one by its index.
    pub fn all() -> Vec<Self> {
        use {Completions as C, Request as R};
        let requests = [
            R::OneSge,
            R::Direct,
            R::Inline(32),
            R::Inline(64),
            R::Inline(256),
            R::List,
            R::Sges(2),
            R::Sges(4),
            R::Datagram,
            R::Atomic,
        ];
        let receives = [(1, 1), (16, 1), (1, 2)].map(|(list, sges)| Receives { list, sges });
        let polls = [
            (C::Sends, 1),
            (C::Sends, 16),
            (C::Receives, 1),
            (C::Receives, 16),
            (C::Inline, 1),
            (C::Shared, 1),
            (C::Shared, 16),
            (C::Datagrams, 1),
            (C::Spread, 16),
            (C::None, 1),
        ];
        let mut rows = Vec::from(requests.map(Self::PostSend));
        rows.extend(receives.map(Self::PostRecv));
        rows.extend(receives.map(Self::Hip08Recv));
        rows.extend(polls.map(|(held, most)| Self::PollCq(held, most)));
        rows.push(Self::Perftest);
        rows.extend(requests.map(Self::Builder));
        rows.extend(receives.map(Self::PostSrqRecv));
        rows.extend(polls.map(|(held, most)| Self::StartPoll(held, most)));
        rows.extend([
            Self::PostSend(R::Cold(COLD)),
            Self::PostSend(R::Cold(10 * COLD)),
            Self::PostSend(R::InTurn),
            Self::Builder(R::Cold(COLD)),
            Self::ColdRecv,
            Self::Refill,
            Self::PollCq(C::Cold, 1),
            Self::PostAndPoll,
        ]);
        rows
    }

    /// Whether it goes from QP to QP, so that none is in the nearest cache.
    pub fn is_cold(self) -> bool {
        matches!(
            self,
            Self::PostSend(Request::Cold(_) | Request::InTurn)
                | Self::Builder(Request::Cold(_))
                | Self::ColdRecv
                | Self::Refill
                | Self::PollCq(Completions::Cold, _)
        )
    }
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let request = |request| match request {
            Request::OneSge => "1 SGE".to_owned(),
            Request::Inline(bytes) => format!("{bytes} B inline"),
            Request::List => "16 at once".to_owned(),
            Request::Sges(count) => format!("{count} SGEs"),
            Request::Datagram => "UD".to_owned(),
            Request::Atomic => "atomic".to_owned(),
            Request::Direct => "direct WQE".to_owned(),
            Request::Cold(qps) => format!("over {qps} QPs"),
            Request::InTurn => format!("over {COLD} QPs in turn"),
        };
        let receive = |receives| match receives {
            Receives { list: 1, sges: 1 } => "1 SGE".to_owned(),
            Receives { list: 1, sges } => format!("{sges} SGEs"),
            Receives { list, .. } => format!("{list} at once"),
        };
        let poll = |held, most| match held {
            Completions::Sends => format!("{most} send"),
            Completions::Receives => format!("{most} receive"),
            Completions::Inline => format!("{most} receive in its CQE"),
            Completions::Shared => format!("{most} SRQ receive"),
            Completions::Datagrams => format!("{most} UD receive"),
            Completions::Cold => format!("over {COLD} QPs"),
            Completions::Spread => format!("{most} of {SPREAD} QPs"),
            Completions::None => "empty".to_owned(),
        };
        match *self {
            Self::PostSend(shape) => write!(f, "post_send {}", request(shape)),
            Self::Builder(shape) => write!(f, "ibv_wr {}", request(shape)),
            Self::PostRecv(shape) => write!(f, "post_recv {}", receive(shape)),
            Self::Hip08Recv(shape) => write!(f, "post_recv {} on HIP08", receive(shape)),
            Self::ColdRecv => write!(f, "post_recv over {COLD} QPs"),
            Self::Refill => write!(f, "post_recv over {COLD} full QPs"),
            Self::PostSrqRecv(shape) => write!(f, "post_srq_recv {}", receive(shape)),
            Self::PollCq(held, most) => write!(f, "poll_cq {}", poll(held, most)),
            Self::StartPoll(held, most) => write!(f, "start_poll {}", poll(held, most)),
            Self::Perftest => f.write_str("post_send and poll_cq by turns"),
            Self::PostAndPoll => f.write_str("post_send and poll_cq"),
        }
    }
}
