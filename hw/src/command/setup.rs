//! The data of the commands that set a function up. `A` and `B` are chained descriptors.

layout! {
    /// The reply to `QUERY_HW_VER`.
    pub struct HwVersion[24] {
        VENDOR_ID = 15:0,
        HW_VERSION = 31:16,
    }

    /// The reply to `QUERY_FW_VER`.
    pub struct FwVersion[24] {
        FW_VER = 31:0,
    }

    /// The reply to `QUERY_FUNC_INFO`.
    pub struct FuncInfo[24] {
        OWN_FUNC_NUM = 31:0,
        OWN_MAC_ID = 63:32,
    }

    /// The data of `EXT_CFG`.
    pub struct QpShare[24] {
        QP_NUM = 87:64,
    }

    /// The data of `CFG_GLOBAL_PARAM`.
    pub struct GlobalParam[24] {
        /// Clock cycles in a microsecond, less one.
        US_CYCLES = 9:0,
        UDP_PORT = 31:16,
    }

    /// The data of `SWITCH_PARAMETER_CFG`.
    pub struct SwitchParam[24] {
        ROCEE_SEL = 31:0,
        VF_ID = 42:35,
        ALW_LPBK = 65:65,
        ALW_LCL_LPBK = 66:66,
        ALW_DST_OVRD = 67:67,
    }

    /// A function's root slots, in `QUERY_PF_RES`, `QUERY_VF_RES` and `ALLOC_VF_RES`.
    pub struct FuncResA[24] {
        VF_ID = 7:0,
        QPC_BT_IDX = 42:32,
        QPC_BT_NUM = 59:48,
        SRQC_BT_IDX = 72:64,
        SRQC_BT_NUM = 89:80,
        CQC_BT_IDX = 104:96,
        CQC_BT_NUM = 121:112,
        MPT_BT_IDX = 136:128,
        MPT_BT_NUM = 153:144,
        EQC_BT_IDX = 168:160,
        EQC_BT_NUM = 185:176,
    }

    /// A function's other resources, after [`FuncResA`].
    pub struct FuncResB[24] {
        SMAC_IDX = 39:32,
        SMAC_NUM = 48:40,
        SGID_IDX = 71:64,
        SGID_NUM = 80:72,
        QID_IDX = 105:96,
        /// The number of service levels.
        QID_NUM = 122:112,
        /// `QID_NUM` as `ALLOC_VF_RES` and `QUERY_VF_RES` have it.
        V_QID_NUM = 115:112,
        SCCC_BT_IDX = 136:128,
        SCCC_BT_NUM = 145:137,
        GMV_BT_IDX = 167:160,
        GMV_BT_NUM = 176:168,
        /// `GMV_BT_NUM` as `ALLOC_VF_RES` and `QUERY_VF_RES` have it.
        V_GMV_BT_NUM = 184:176,
    }

    /// The reply to `QUERY_PF_TIMER_RES`.
    pub struct TimerRes[24] {
        QPC_ITEM_IDX = 43:32,
        QPC_ITEM_NUM = 60:48,
        CQC_ITEM_IDX = 74:64,
        CQC_ITEM_NUM = 91:80,
    }

    /// The data of `CFG_BT_ATTR`: each context table's page sizes and hops.
    pub struct TableAttr[24] {
        QPC_BA_PGSZ = 3:0,
        QPC_BUF_PGSZ = 7:4,
        QPC_HOPNUM = 9:8,
        SRQC_BA_PGSZ = 35:32,
        SRQC_BUF_PGSZ = 39:36,
        SRQC_HOPNUM = 41:40,
        CQC_BA_PGSZ = 67:64,
        CQC_BUF_PGSZ = 71:68,
        CQC_HOPNUM = 73:72,
        MPT_BA_PGSZ = 99:96,
        MPT_BUF_PGSZ = 103:100,
        MPT_HOPNUM = 105:104,
        SCCC_BA_PGSZ = 131:128,
        SCCC_BUF_PGSZ = 135:132,
        SCCC_HOPNUM = 137:136,
    }

    /// The data of `CFG_ENTRY_SIZE`.
    pub struct EntrySize[24] {
        /// An [`EntryKind`].
        TYPE = 31:0,
        VALUE = 191:160,
    }

    /// The data of `CFG_EXT_LLM`: the device's scratch memory, as a linked list of pages.
    pub struct LinkTableA[24] {
        BA = 63:0,
        DEPTH = 76:64,
        PGSZ = 83:80,
        INIT_EN = 84:84,
        HEAD_BA = 147:96 >> 12,
        HEAD_NXTPTR = 159:148,
        HEAD_PTR = 171:160,
    }

    /// The list's tail, after [`LinkTableA`].
    pub struct LinkTableB[24] {
        TAIL_BA = 51:0 >> 12,
        TAIL_PTR = 75:64,
    }

    /// An entry of the table at [`LinkTableA::BA`].
    pub struct LinkEntry[8] {
        PAGE = 51:0 >> 12,
        NEXT = 63:52,
    }

    /// The data of `CFG_GMV_BT`: one page of HIP09's GID table.
    pub struct GmvPage[24] {
        BA = 51:0 >> 12,
        IDX = 95:64,
    }

    /// The data of `CFG_GMV_TBL`: a GID on HIP09.
    pub struct GmvEntryA[24] {
        /// The GID's first 8 bytes, in memory order.
        SGID_FIRST = 63:0,
        SGID_LAST = 127:64,
        /// A [`GidType`].
        VF_SGID_TYPE = 129:128,
        VF_VLAN_EN = 130:130,
        VF_VLAN_ID = 155:144,
    }

    /// The GID's MAC address and index, after [`GmvEntryA`].
    pub struct GmvEntryB[24] {
        SMAC = 47:0,
        SGID_IDX = 71:64,
    }

    /// The data of `CFG_SGID_TB`: a GID on HIP08.
    pub struct SgidEntry[24] {
        TABLE_IDX = 7:0,
        /// The GID's first 8 bytes, in memory order.
        SGID_FIRST = 95:32,
        SGID_LAST = 159:96,
        /// A [`GidType`].
        VF_SGID_TYPE = 161:160,
    }

    /// The data of `CFG_SMAC_TB`: the port's MAC address on HIP08.
    pub struct SmacEntry[24] {
        IDX = 7:0,
        SMAC = 79:32,
    }

    /// The data of `FUNC_CLEAR`, and the reply to reading it.
    pub struct FuncClear[24] {
        FUNC_ID = 31:0,
        RST_FUN_DONE = 32:32,
    }

    /// The data of `CLR_SCCC`.
    pub struct ScccClear[24] {
        QPN = 31:0,
    }

    /// The reply to `QUERY_SCCC`.
    pub struct ScccClearDone[24] {
        CLR_DONE = 31:0,
    }
}

codes! {
    /// The context whose size [`EntrySize`] sets.
    pub struct EntryKind(u32) {
        QPC_SIZE = 1,
        SCCC_SIZE = 2,
    }

    /// The packet format that goes with a GID.
    pub struct GidType(u8) {
        ROCE_V1 = 0,
        ROCE_V2_IPV4 = 1,
        ROCE_V2_IPV6 = 2,
    }
}
