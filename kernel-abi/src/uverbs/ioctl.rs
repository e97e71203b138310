//! The ioctl form: a method of an object, with a list of attributes.

/// The request number of every uverbs ioctl.
pub const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

plain! {
    /// What the ioctl's argument points at. The attributes follow it.
    pub struct IoctlHdr {
        /// Of the header and the attributes together.
        length: u16,
        object_id: u16,
        method_id: u16,
        num_attrs: u16,
        reserved1: u64,
        driver_id: u32,
        reserved2: u32,
    }

    /// One argument or result.
    pub struct Attr {
        attr_id: u16,
        /// Zero for a handle or a descriptor.
        len: u16,
        flags: u16,
        attr_data: u16,
        /// A handle, a descriptor, an input of up to 8 bytes, or else an address.
        data: u64,
    }
}

numbers! {
    /// The flags of an [`Attr`].
    flag: u16 = "UVERBS_ATTR_F_" { MANDATORY = 1 << 0, VALID_OUTPUT = 1 << 1 }
    /// The objects.
    object: u16 = "UVERBS_OBJECT_" {
        DEVICE = 0, PD = 1, CQ = 3, QP = 4, SRQ = 5, AH = 6, MR = 7, MW = 8, XRCD = 10,
        ASYNC_EVENT = 16,
    }
    /// The methods, each within its object.
    method: u16 = "UVERBS_METHOD_" {
        INVOKE_WRITE = 0, QUERY_PORT = 2, GET_CONTEXT = 3, QUERY_GID_TABLE = 5, QUERY_GID_ENTRY = 6,
        PD_DESTROY = 0, CQ_CREATE = 0, CQ_DESTROY = 1, QP_CREATE = 0, QP_DESTROY = 1,
        SRQ_CREATE = 0, SRQ_DESTROY = 1, AH_DESTROY = 0, MR_DESTROY = 1, MW_DESTROY = 0,
        XRCD_DESTROY = 0, ASYNC_EVENT_ALLOC = 0,
    }
    /// The attributes that carry the driver's payloads.
    payload: u16 = "UVERBS_ATTR_UHW_" { IN = 0x1000, OUT = 0x1001 }
    /// The attributes that wrap a written command.
    invoke_write: u16 = "UVERBS_ATTR_" { CORE_IN = 0, CORE_OUT = 1, WRITE_CMD = 2 }
    /// The attributes for querying a port.
    query_port: u16 = "UVERBS_ATTR_QUERY_PORT_" { PORT_NUM = 0, RESP = 1 }
    /// The attributes for making the context.
    get_context: u16 = "UVERBS_ATTR_GET_CONTEXT_" { NUM_COMP_VECTORS = 0, CORE_SUPPORT = 1 }
    /// The attributes for listing the GIDs.
    query_gid_table: u16 = "UVERBS_ATTR_QUERY_GID_TABLE_" {
        ENTRY_SIZE = 0, FLAGS = 1, RESP_ENTRIES = 2, RESP_NUM_ENTRIES = 3,
    }
    /// The attributes for querying a GID.
    query_gid_entry: u16 = "UVERBS_ATTR_QUERY_GID_ENTRY_" {
        PORT = 0, GID_INDEX = 1, FLAGS = 2, RESP_ENTRY = 3,
    }
    /// The attribute for opening an asynchronous event file.
    async_event_alloc: u16 = "UVERBS_ATTR_ASYNC_EVENT_ALLOC_" { FD_HANDLE = 0 }
    /// The attributes for creating a CQ.
    create_cq: u16 = "UVERBS_ATTR_CREATE_CQ_" {
        HANDLE = 0, CQE = 1, USER_HANDLE = 2, COMP_CHANNEL = 3, COMP_VECTOR = 4, FLAGS = 5,
        RESP_CQE = 6, EVENT_FD = 7,
    }
    /// The attributes for creating a QP.
    create_qp: u16 = "UVERBS_ATTR_CREATE_QP_" {
        HANDLE = 0, XRCD_HANDLE = 1, PD_HANDLE = 2, SRQ_HANDLE = 3, SEND_CQ_HANDLE = 4,
        RECV_CQ_HANDLE = 5, USER_HANDLE = 7, CAP = 8, TYPE = 9, FLAGS = 10, EVENT_FD = 12,
        RESP_CAP = 13, RESP_QP_NUM = 14,
    }
    /// The attributes for creating an SRQ.
    create_srq: u16 = "UVERBS_ATTR_CREATE_SRQ_" {
        HANDLE = 0, PD_HANDLE = 1, XRCD_HANDLE = 2, CQ_HANDLE = 3, USER_HANDLE = 4, MAX_WR = 5,
        MAX_SGE = 6, LIMIT = 7, TYPE = 9, EVENT_FD = 10, RESP_MAX_WR = 11, RESP_MAX_SGE = 12,
        RESP_SRQ_NUM = 13,
    }
    /// The attributes for destroying a QP. Every other object has the same, or just the handle.
    destroy: u16 = "UVERBS_ATTR_DESTROY_QP_" { HANDLE = 0, RESP = 1 }
}
