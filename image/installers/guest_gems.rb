# frozen_string_literal: true

# guest_gems.rb FOLDER: installs the gems in FOLDER/archives into FOLDER.
#
# FOLDER/outranked then lists the libraries of those that the image has a newer release of.

require "rubygems/installer"

folder = ARGV.fetch(0)
# An extension's build may load the gems that were installed before it.
ENV["GEM_PATH"] = "#{folder}:"
Gem.clear_paths
options = { install_dir: folder, ignore_dependencies: true, wrappers: true, env_shebang: true }

installed = Dir.glob("#{folder}/archives/*.gem").map do |archive|
  installer = Gem::Installer.at(archive, options.dup)
  installer.install
rescue Gem::Ext::BuildError => e
  abort "#{e.message}\n#{installer.spec.full_name} has a native extension, which needs an image " \
        "with a C compiler, make and Ruby's headers"
rescue Gem::Exception => e
  abort e.message
end
outranked = installed.select do |spec|
  Gem::Specification.find_all_by_name(spec.name, "> #{spec.version}").any?
end
File.write("#{folder}/outranked", outranked.flat_map(&:full_require_paths).join(":"))
FileUtils.rm_rf(Dir.glob("#{folder}/{archives,cache,extensions/**/{gem_make.out,mkmf.log}}"))
