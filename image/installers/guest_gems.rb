# frozen_string_literal: true

# guest_gems.rb DIR: installs the gems in DIR/archives into DIR.
#
# DIR/outranked then lists the libraries of those that the image has a newer release of.

require "fileutils"
require "rubygems/installer"

directory = ARGV.fetch(0)
# An extension's build may load the gems that were installed before it.
ENV["GEM_PATH"] = "#{directory}:"
Gem.clear_paths
options = { install_dir: directory, ignore_dependencies: true, wrappers: true, env_shebang: true }

installed = Dir.glob("#{directory}/archives/*.gem").map do |archive|
  installer = Gem::Installer.at(archive, options.dup)
  installer.install
rescue Gem::Ext::BuildError => e
  abort "#{e.message}\nthe native extension of #{installer.spec.full_name} did not build; an " \
        "image names the compilers and headers for that in `language.build_packages`"
rescue Gem::Exception => e
  abort e.message
end
outranked = installed.select do |spec|
  Gem::Specification.find_all_by_name(spec.name, "> #{spec.version}").any?
end
File.write("#{directory}/outranked", outranked.flat_map(&:full_require_paths).join(":"))
FileUtils.rm_rf(Dir.glob("#{directory}/{archives,cache,extensions/**/{gem_make.out,mkmf.log}}"))
