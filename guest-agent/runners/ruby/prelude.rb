# frozen_string_literal: true

# Every `ruby` that starts in a sandbox loads this file, through the image's defaults for RubyGems.

require "/usr/local/lib/oncevm/native.so"
$LOADED_FEATURES.pop
load "#{__dir__}/random.rb"
Object.send(:remove_const, :OncevmRandom)::Seeds.install(Object.send(:remove_const, :OncevmNative))
