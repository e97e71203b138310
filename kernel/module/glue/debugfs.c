// SPDX-License-Identifier: GPL-2.0-only
/* The files in debugfs. */
#include <linux/debugfs.h>

#include "glue.h"

static struct dentry *root, *alias;

void glue_debugfs_init(void)
{
	root = debugfs_create_dir(KBUILD_MODNAME, NULL);
}

/* Scripts that were written for the stock driver look there. It must be known not to be loaded. */
void glue_debugfs_add_alias(void)
{
	alias = debugfs_create_symlink("hns_roce", NULL, KBUILD_MODNAME);
}

void glue_debugfs_exit(void)
{
	debugfs_remove(alias);
	debugfs_remove(root);
}

static int dca_show(struct seq_file *file, void *unused)
{
	return hns_rs.dca_show(file->private, file);
}
DEFINE_SHOW_ATTRIBUTE(dca);

static int sw_stat_show(struct seq_file *file, void *unused)
{
	return hns_rs.statistics_show(file->private, file);
}
DEFINE_SHOW_ATTRIBUTE(sw_stat);

static int get_gsi_sl(void *device, u64 *value)
{
	return hns_rs.get_gsi_sl(device, value);
}

static int set_gsi_sl(void *device, u64 value)
{
	return hns_rs.set_gsi_sl(device, value);
}
DEFINE_DEBUGFS_ATTRIBUTE(gsi_sl_fops, get_gsi_sl, set_gsi_sl, "%llu\n");

struct dentry *glue_create_debugfs(struct ib_device *device)
{
	struct dentry *directory = debugfs_create_dir(dev_name(device->dev.parent), root);

	debugfs_create_file("dca", 0400, directory, device, &dca_fops);
	debugfs_create_file_unsafe("gsi_sl", 0600, directory, device, &gsi_sl_fops);
	debugfs_create_file("sw_stat", 0400, debugfs_create_dir("sw_stat", directory), device,
			    &sw_stat_fops);
	return directory;
}

static int get_parameter(void *data, u64 *value)
{
	const struct glue_parameter *parameter = data;

	return hns_rs.get_parameter(parameter->device, parameter->index, value);
}

static int set_parameter(void *data, u64 value)
{
	const struct glue_parameter *parameter = data;

	return hns_rs.set_parameter(parameter->device, parameter->index, value);
}
DEFINE_DEBUGFS_ATTRIBUTE(parameter_fops, get_parameter, set_parameter, "%llu\n");

void glue_create_parameter(struct dentry *directory, const char *name, struct glue_parameter *parameter)
{
	debugfs_create_file_unsafe(name, 0600, directory, parameter, &parameter_fops);
}

struct dentry *glue_create_directory(struct dentry *parent, const char *name)
{
	return debugfs_create_dir(name, parent);
}
