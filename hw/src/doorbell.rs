//! Doorbells: single 64-bit stores that move a queue's index.

layout! {
    /// Moves a work queue's producer or a CQ's consumer, or arms a CQ.
    pub struct Doorbell[8] {
        /// The queue's number.
        TAG = 23:0,
        /// A [`DoorbellKind`].
        CMD = 27:24,
        /// In a direct-WQE window, set for a WQE and clear for a doorbell.
        FLAG = 31:31,
        PI = 47:32,
        SL = 50:48,
        CQ_CI = 55:32,
        /// Arms for solicited completions only.
        CQ_NOTIFY = 56:56,
        /// Counts the CQ's events, so that the device can tell a new arming from a repeated one.
        CQ_CMD_SN = 58:57,
    }

    /// Moves an event queue's consumer.
    pub struct EqDoorbell[8] {
        TAG = 7:0,
        /// An [`EqDoorbellKind`].
        CMD = 17:16,
        CI = 55:32,
    }
}

codes! {
    /// What a [`Doorbell`] is for.
    pub struct DoorbellKind(u8) {
        SQ = 0,
        RQ = 1,
        SRQ = 2,
        CQ = 3,
        CQ_ARM = 4,
    }

    /// What an [`EqDoorbell`] is for.
    pub struct EqDoorbellKind(u8) {
        AEQ = 0,
        AEQ_ARMED = 1,
        CEQ = 2,
        CEQ_ARMED = 3,
    }
}
