//! What the benchmark's client can measure.

/// How many QPs share the CQ of [`Completions::Spread`].
pub const SPREAD: usize = 1024;
/// How many QPs a cold row uses in turn.
pub const COLD: usize = 1000;

/// The function inside which instructions are counted.
pub const MEASURED: &str = "hns_bench_measured";
/// The function that is called after each [`MEASURED`], for tracers that cannot see a return.
pub const FINISHED: &str = "hns_bench_finished";

/// The shape of a send request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// An RDMA write from one SGE.
    OneSge,
    /// An RDMA write of so many inline bytes.
    Inline(u32),
    /// Sixteen of [`Self::OneSge`] for one doorbell.
    List,
    /// An RDMA write from four SGEs.
    FourSges,
    /// A UD send from one SGE.
    Datagram,
    /// A fetch and add.
    Atomic,
    /// [`Self::OneSge`], on a card that has direct WQE.
    Direct,
    /// [`Self::OneSge`], on each of [`COLD`] QPs in turn.
    Cold,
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
    /// Sends, in turn of each of [`COLD`] QPs.
    Cold,
    /// Sends, in turn of each of [`SPREAD`] QPs.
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
    /// `ibv_post_recv`, with lists of this length.
    PostRecv(usize),
    /// `ibv_post_recv`, on each of [`COLD`] QPs in turn.
    ColdRecv,
    /// The same on queues that are kept full, so that each post takes the only free slot.
    Refill,
    /// `ibv_post_srq_recv`, with lists of this length.
    PostSrqRecv(usize),
    /// `ibv_poll_cq`, for this many entries a call.
    PollCq(Completions, usize),
    /// `ibv_start_poll`, reading this many entries before `ibv_end_poll`.
    StartPoll(Completions, usize),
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
            R::FourSges,
            R::Datagram,
            R::Atomic,
        ];
        let polls = [
            (C::Sends, 1),
            (C::Sends, 16),
            (C::Receives, 1),
            (C::Receives, 16),
            (C::Inline, 1),
            (C::Spread, 16),
            (C::None, 1),
        ];
        let mut rows = Vec::from(requests.map(Self::PostSend));
        rows.extend([1, 16].map(Self::PostRecv));
        rows.extend(polls.map(|(held, most)| Self::PollCq(held, most)));
        rows.extend(requests.map(Self::Builder));
        rows.extend([1, 16].map(Self::PostSrqRecv));
        rows.extend(polls.map(|(held, most)| Self::StartPoll(held, most)));
        rows.extend([
            Self::PostSend(R::Cold),
            Self::Builder(R::Cold),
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
            Self::PostSend(Request::Cold)
                | Self::Builder(Request::Cold)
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
            Request::FourSges => "4 SGEs".to_owned(),
            Request::Datagram => "UD".to_owned(),
            Request::Atomic => "atomic".to_owned(),
            Request::Direct => "direct WQE".to_owned(),
            Request::Cold => "cold".to_owned(),
        };
        let poll = |held, most| match held {
            Completions::Sends => format!("{most} send"),
            Completions::Receives => format!("{most} receive"),
            Completions::Inline => format!("{most} receive in its CQE"),
            Completions::Cold => "cold".to_owned(),
            Completions::Spread => format!("{most} of {SPREAD} QPs"),
            Completions::None => "empty".to_owned(),
        };
        match *self {
            Self::PostSend(shape) => write!(f, "post_send {}", request(shape)),
            Self::Builder(shape) => write!(f, "ibv_wr {}", request(shape)),
            Self::PostRecv(list) => write!(f, "post_recv {list}"),
            Self::ColdRecv => f.write_str("post_recv cold"),
            Self::Refill => f.write_str("post_recv cold, kept full"),
            Self::PostSrqRecv(list) => write!(f, "post_srq_recv {list}"),
            Self::PollCq(held, most) => write!(f, "poll_cq {}", poll(held, most)),
            Self::StartPoll(held, most) => write!(f, "start_poll {}", poll(held, most)),
            Self::PostAndPoll => f.write_str("post_send and poll_cq"),
        }
    }
}
