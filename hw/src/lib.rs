//! What crosses between software and an hns RoCE device.
