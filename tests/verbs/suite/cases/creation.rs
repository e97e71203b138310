//! What can be created, what is granted, and the errno when it cannot.

use hns_verbs::sys::{
    ibv_create_cq_wc_flags, ibv_port_state, ibv_qp_create_send_ops_flags, ibv_qp_init_attr_ex,
    ibv_qp_init_attr_mask, ibv_srq_init_attr_mask, ibv_srq_type,
};

use super::prelude::*;

cases! {
    device_and_port_describe_themselves: Once,
    cq_sizes,
    qp_sizes,
    a_qp_may_ask_for_no_sends: BeyondC,
    srq_sizes: Once,
    every_granted_sge_works,
    query_returns_what_was_set,
    unsupported_features_say_so: Once,
    objects_in_use_cannot_go,
    tag_matching_is_unsupported: Once | CDefect,
    datagram_qps_are_unsupported_on_hip08: Once | CDefect,
    address_handles_are_unsupported_on_hip08: Once | CDefect,
    bad_datagram_arguments_are_invalid_on_either_chip: Once | CDefect,
    cq_ignores_a_parent_domain_without_its_mask_bit: Once | CDefect,
    xrc_target_ignores_a_domain_without_its_mask_bit: Once | CDefect,
}

fn device_and_port_describe_themselves() {
    let context = open().context;
    let limits = context.limits();
    assert!(
        [0x100, 0x130].contains(&limits.hw_ver),
        "{:#x}",
        limits.hw_ver
    );
    let firmware = limits.fw_ver.iter().take_while(|&&byte| byte != 0);
    let firmware: String = firmware
        .map(|&byte| char::from(byte.to_ne_bytes()[0]))
        .collect();
    let parts: Vec<_> = firmware.split('.').map(str::parse::<u16>).collect();
    assert!(
        parts.len() == 3 && parts.iter().all(|part| part.is_ok()),
        "{firmware}"
    );
    assert_eq!(limits.phys_port_cnt, 1);
    assert_eq!(
        context.query_port(1).unwrap().state,
        ibv_port_state::IBV_PORT_ACTIVE
    );
    assert_eq!(context.query_port(2).err(), Some(Errno::EINVAL));
}

fn cq_sizes() {
    let rig = open();
    for entries in [0, rig.context.limits().max_cqe as u32 + 1, u32::MAX] {
        let outcome = rig.context.create_cq(&CqSpec::of(entries));
        assert_eq!(outcome.err(), Some(Errno::EINVAL), "{entries} entries");
    }
    assert!(rig.cq(1).reported_depth() >= 1);
}

/// The most SGEs that a receive is granted, of a device that reports `most`. An old kernel leaves
/// HIP08's end mark no room beside so many.
fn most_receive_sges(rig: &Rig, most: u32) -> u32 {
    most - u32::from(rig.context.is_hip08() && linux_is_before([5, 13]))
}

fn qp_sizes() {
    let rig = open();
    let limits = rig.context.limits();
    let (most_wrs, most_sges) = (limits.max_qp_wr as u32, limits.max_sge as u32);
    let spec = |[send_wr, recv_wr, send_sge, recv_sge]: [u32; 4]| QpSpec {
        send_wr,
        recv_wr,
        send_sge,
        recv_sge,
        ..QpSpec::default()
    };
    for sizes in [
        [most_wrs + 1, 1, 1, 1],
        [u32::MAX, 1, 1, 1],
        [1, most_wrs + 1, 1, 1],
        [1, 1, most_sges + 1, 1],
        [1, 1, 1, most_sges + 1],
        [1, 1, 1, u32::MAX],
    ] {
        assert_eq!(
            try_qp(&rig, &spec(sizes)).err(),
            Some(Errno::EINVAL),
            "{sizes:?}"
        );
    }
    for asked in [
        [1, 1, 1, 1],
        [64, 0, 2, 0],
        [65, 65, 3, 3],
        [most_wrs, 1, 1, 1],
        [1, 1, most_sges, most_receive_sges(&rig, most_sges)],
    ] {
        let cap = try_qp(&rig, &spec(asked)).unwrap().granted();
        let granted = [
            cap.max_send_wr,
            cap.max_recv_wr,
            cap.max_send_sge,
            cap.max_recv_sge,
        ];
        assert!(
            granted.iter().zip(asked).all(|(&got, asked)| got >= asked),
            "{asked:?} {granted:?}"
        );
    }
}

fn a_qp_may_ask_for_no_sends() {
    let rig = open();
    let b = rig.end(&QpSpec {
        send_wr: 0,
        send_sge: 0,
        ..QpSpec::default()
    });
    transfer(&rig.peer_of(&b), &b, 1, 100);
    post_receives(&b, 2..5);
    b.qp.force(State::ERR);
    b.recv_cq.all_end(2..5, FLUSHED);
}

fn srq_sizes() {
    let rig = open();
    let limits = rig.context.limits();
    let (most_wrs, most_sges) = (limits.max_srq_wr as u32, limits.max_srq_sge as u32);
    for (wrs, sges) in [
        (1, 0),
        (most_wrs + 1, 1),
        (1, most_sges + 1),
        (u32::MAX, u32::MAX),
    ] {
        assert_eq!(
            rig.pd.create_srq(wrs, sges).err(),
            Some(Errno::EINVAL),
            "{wrs}, {sges}"
        );
    }
    for (wrs, sges) in [(most_wrs, 1), (1, most_receive_sges(&rig, most_sges))] {
        let granted = rig.pd.create_srq(wrs, sges).unwrap().granted();
        assert!(granted.max_wr >= wrs && granted.max_sge >= sges);
    }
}

fn every_granted_sge_works() {
    let rig = open();
    for asked in [1, 2, 3, 6, 17, rig.context.limits().max_sge as u32] {
        let (a, b) = rig.pair(&with_sges(asked));
        let (gather, scatter) = (a.qp.granted().max_send_sge, b.qp.granted().max_recv_sge);
        let parts = |mr: &Mr, count: u32, len: u32| {
            each(0..count.into(), |part| {
                mr.sge(part as usize * len as usize, len as usize)
            })
        };
        let bytes = a.mr.fill(0, (gather * scatter) as usize, asked.into());
        b.qp.post_recv(&[Recv::new(1, parts(&b.mr, scatter, gather))])
            .unwrap();
        a.qp.post(&[Wr::new(1, Op::Send, parts(&a.mr, gather, scatter))])
            .unwrap();
        b.recv_cq.succeeds(1);
        b.mr.assert_holds_only(0, &bytes);
    }
}

fn query_returns_what_was_set() {
    let path = Path {
        mtu: Mtu::B256,
        retries: 5,
        rnr_retries: 7,
        sl: 3,
        traffic_class: 26 << 2,
        ..Path::default()
    };
    let (a, b) = open().pair_over(
        &QpSpec {
            inline: 32,
            ..with_sges(3)
        },
        &path,
    );
    transfer(&a, &b, 1, 1000);
    let (attr, init) = a.qp.query();
    assert_eq!(
        (State(attr.qp_state), Mtu(attr.path_mtu)),
        (State::RTS, path.mtu)
    );
    assert_eq!(
        (attr.dest_qp_num, attr.retry_cnt, attr.rnr_retry),
        (b.qp.number(), 5, 7)
    );
    assert_eq!(attr.ah_attr.sl, path.sl);
    let sizes = |cap: sys::ibv_qp_cap| {
        [
            cap.max_send_wr,
            cap.max_recv_wr,
            cap.max_send_sge,
            cap.max_recv_sge,
            cap.max_inline_data,
        ]
    };
    assert_eq!(
        [sizes(attr.cap), sizes(init.cap)],
        [sizes(a.qp.granted()); 2]
    );
}

/// Programs and rdma-core's own tests fall back on EOPNOTSUPP, and give up on anything else.
fn unsupported_features_say_so() {
    let rig = open();
    let unsupported = Some(Errno::EOPNOTSUPP);
    for kind in [QpType::UC, QpType::RAW_PACKET] {
        assert_eq!(try_qp(&rig, &of_kind(kind)).err(), unsupported);
    }
    let with_tso = |attr: &mut ibv_qp_init_attr_ex| {
        attr.comp_mask |= ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS.0;
        attr.send_ops_flags = ibv_qp_create_send_ops_flags::IBV_QP_EX_WITH_TSO.0.into();
    };
    let with_hash = |attr: &mut ibv_qp_init_attr_ex| {
        attr.comp_mask |= ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_RX_HASH.0;
    };
    for edit in [&with_tso as &dyn Fn(&mut _), &with_hash] {
        let spec = QpSpec {
            edit: Some(edit),
            ..QpSpec::default()
        };
        assert_eq!(try_qp(&rig, &spec).err(), unsupported);
    }
    let timestamps = ibv_create_cq_wc_flags::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.0;
    assert_eq!(
        try_cq(&rig, |attr| attr.wc_flags = timestamps.into()).err(),
        unsupported
    );
    assert_eq!(
        try_cq(&rig, |attr| attr.comp_mask = 1 << 20).err(),
        unsupported
    );
    assert_eq!(rig.cq(64).resize(4096).err(), unsupported);
}

fn objects_in_use_cannot_go() {
    let rig = open();
    let srq = rig.pd.create_srq(4, 1).unwrap();
    let (a, b) = rig.pair(&on_srq(&srq));
    let refusals = [
        rig.pd.refused_destroy(),
        a.send_cq.refused_destroy(),
        b.recv_cq.refused_destroy(),
        srq.refused_destroy(),
    ];
    assert_eq!(refusals, [Errno::EBUSY; 4]);
    srq.post_recv(&[receive(&b.mr, 1)]).unwrap();
    pass_message(&a, &b, 1);
}

fn tag_matching_is_unsupported() {
    let outcome = open().pd.create_srq_with(64, 1, None, |attr| {
        attr.comp_mask |= ibv_srq_init_attr_mask::IBV_SRQ_INIT_ATTR_TYPE.0;
        attr.srq_type = ibv_srq_type::IBV_SRQT_TM;
    });
    assert_eq!(outcome.err(), Some(Errno::EOPNOTSUPP));
}

fn datagram_errno(rig: &Rig) -> Option<Errno> {
    rig.context.is_hip08().then_some(Errno::EOPNOTSUPP)
}

fn datagram_qps_are_unsupported_on_hip08() {
    let rig = open();
    assert_eq!(
        try_qp(&rig, &of_kind(QpType::UD)).err(),
        datagram_errno(&rig)
    );
}

fn address_handles_are_unsupported_on_hip08() {
    let rig = open();
    assert_eq!(
        rig.pd.create_ah(rig.context.own_address()).err(),
        datagram_errno(&rig)
    );
}

fn bad_datagram_arguments_are_invalid_on_either_chip() {
    let rig = open();
    let too_deep = QpSpec {
        kind: QpType::UD,
        send_wr: u32::MAX,
        ..QpSpec::default()
    };
    assert_eq!(try_qp(&rig, &too_deep).err(), Some(Errno::EINVAL));
    let mut no_grh = rig.context.own_address();
    no_grh.is_global = 0;
    assert_eq!(rig.pd.create_ah(no_grh).err(), Some(Errno::EINVAL));
}

fn cq_ignores_a_parent_domain_without_its_mask_bit() {
    let rig = open();
    let cq = try_cq(&rig, |attr| attr.parent_domain = std::ptr::dangling_mut()).unwrap();
    let (a, b) = pair_on_cq(&rig, &cq);
    transfer(&a, &b, 1, 100);
}

fn xrc_target_ignores_a_domain_without_its_mask_bit() {
    let xrcd = open_for(Feature::Xrc).context.open_xrcd(None).unwrap();
    let target = xrcd
        .create_qp(|attr| attr.pd = std::ptr::dangling_mut())
        .unwrap();
    assert_eq!(target.state(), State::RESET);
}
