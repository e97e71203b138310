//! Completion queues and shared receive queues.

plain! {
    /// Opens a completion channel.
    pub struct CreateCompChannel {
        response: u64,
    }

    /// The reply to [`CreateCompChannel`].
    pub struct CreateCompChannelResp {
        fd: u32,
    }

    /// Creates a CQ.
    pub struct CreateCq {
        response: u64,
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32,
        reserved: u32,
    }

    /// The reply to [`CreateCq`].
    pub struct CreateCqResp {
        cq_handle: u32,
        cqe: u32,
    }

    /// The extended form of [`CreateCq`].
    pub struct ExCreateCq {
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32,
        comp_mask: u32,
        flags: u32,
        reserved: u32,
    }

    /// The reply to [`ExCreateCq`].
    pub struct ExCreateCqResp {
        base: CreateCqResp,
        comp_mask: u32,
        response_length: u32,
    }

    /// How many completions, or microseconds, an event waits for.
    pub struct CqModeration {
        cq_count: u16,
        cq_period: u16,
    }

    /// Sets a CQ's moderation.
    pub struct ExModifyCq {
        cq_handle: u32,
        attr_mask: u32,
        attr: CqModeration,
        reserved: u32,
    }

    /// Destroys a CQ.
    pub struct DestroyCq {
        response: u64,
        cq_handle: u32,
        reserved: u32,
    }

    /// The reply to [`DestroyCq`].
    pub struct DestroyCqResp {
        comp_events_reported: u32,
        async_events_reported: u32,
    }

    /// Creates a basic SRQ.
    pub struct CreateSrq {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }

    /// Creates an SRQ of any type.
    pub struct CreateXsrq {
        response: u64,
        user_handle: u64,
        srq_type: u32,
        pd_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
        max_num_tags: u32,
        xrcd_handle: u32,
        cq_handle: u32,
    }

    /// The reply to [`CreateSrq`].
    pub struct CreateSrqResp {
        srq_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srqn: u32,
    }

    /// Sets an SRQ's limit.
    pub struct ModifySrq {
        srq_handle: u32,
        attr_mask: u32,
        max_wr: u32,
        srq_limit: u32,
    }

    /// Asks for an SRQ's sizes and limit.
    pub struct QuerySrq {
        response: u64,
        srq_handle: u32,
        reserved: u32,
    }

    /// The reply to [`QuerySrq`].
    pub struct QuerySrqResp {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
        reserved: u32,
    }

    /// Destroys an SRQ.
    pub struct DestroySrq {
        response: u64,
        srq_handle: u32,
        reserved: u32,
    }

    /// The reply to [`DestroySrq`].
    pub struct DestroySrqResp {
        events_reported: u32,
    }
}
