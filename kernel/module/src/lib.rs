// SPDX-License-Identifier: GPL-2.0-only
//! `hns_roce_rs.ko`: `hns_core` on Linux.
//!
//! [`linux`] is the platform under the driver, and [`ib`] the `ib_device` above it. [`client`] answers
//! the NIC driver, and gives each function an [`adapter`]. [`ffi`] makes the entries that C calls.
//!
//! A function with a condition for memory safety is an `unsafe fn`. As elsewhere in the kernel, types
//! do not say where a task may sleep, nor what the device does with the addresses that it is given.
#![no_std]
#![deny(unsafe_code, unsafe_op_in_unsafe_fn)]
#![warn(clippy::undocumented_unsafe_blocks)]

mod adapter;
mod client;
mod ffi;
mod ib;
mod linux;
mod nic;

use bindings as c;

use crate::adapter::debugfs;
use crate::ffi::callback;

/// All that the C half can see of this one.
// SAFETY: nothing else has the name, and the glue passes each entry what its parameters' types state.
#[allow(unsafe_code)]
#[unsafe(export_name = "hns_rs")]
static CALLS: c::hns_rs_calls = c::hns_rs_calls {
    client: c::hnae3_client_ops {
        init_instance: Some(c::glue_init_instance),
        uninit_instance: callback(client::uninit),
        reset_notify: callback(client::reset),
        // The network device tells us of its link.
        link_status_change: None,
        process_hw_error: None,
    },
    init_instance: callback(client::init),
    reg_user_mr: callback(ib::memory::reg_user_mr),
    reg_dma_buf_mr: callback(ib::memory::reg_dma_buf_mr),
    create_cq: callback(ib::cq::create),
    dca_register: callback(ib::dca::register),
    dca_deregister: callback(ib::dca::deregister),
    dca_shrink: callback(ib::dca::shrink),
    dca_attach: callback(ib::dca::attach),
    dca_detach: callback(ib::dca::detach),
    dca_query: callback(ib::dca::query),
    dca_identify: callback(ib::dca::identify),
    dca_release: callback(ib::dca::release),
    dca_keep_receives: callback(ib::dca::keep_receives),
    dca_add_chunk: callback(ib::dca::add_chunk),
    dca_remove_chunks: callback(ib::dca::remove_chunks),
    dca_attach_from: callback(ib::dca::attach_from),
    dca_show: callback(debugfs::show_dca),
    statistics_show: callback(debugfs::show_statistics),
    get_parameter: callback(debugfs::get_parameter),
    set_parameter: callback(debugfs::set_parameter),
    get_gsi_sl: callback(debugfs::get_gsi_sl),
    set_gsi_sl: callback(debugfs::set_gsi_sl),
};
